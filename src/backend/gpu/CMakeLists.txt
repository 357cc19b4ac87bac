halfweight_layer(gpu SOURCES absent.cpp USES model)
