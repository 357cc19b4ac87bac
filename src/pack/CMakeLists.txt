halfweight_layer(pack SOURCES compress.cpp pack.cpp USES checkpoint model)
