halfweight_layer(bench SOURCES attention.cpp decode.cpp linear.cpp tune.cpp USES engine)
