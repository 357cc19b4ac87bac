halfweight_layer(inspect SOURCES inspect.cpp USES engine format)
