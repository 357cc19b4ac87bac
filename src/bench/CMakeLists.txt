halfweight_layer(bench SOURCES decode.cpp linear.cpp USES engine)
