halfweight_layer(format SOURCES packing.cpp reference.cpp survey.cpp USES base)
