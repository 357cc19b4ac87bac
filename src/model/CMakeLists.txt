halfweight_layer(model SOURCES plan.cpp USES base)
