halfweight_layer(format SOURCES host_packer.cpp packing.cpp survey.cpp USES base)
