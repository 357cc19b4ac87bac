halfweight_layer(eval SOURCES eval.cpp USES engine)
