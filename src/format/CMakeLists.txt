halfweight_layer(format SOURCES host_packer.cpp packing.cpp quantized.cpp survey.cpp USES base)
