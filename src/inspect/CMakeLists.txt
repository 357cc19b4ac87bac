halfweight_layer(inspect SOURCES inspect.cpp USES cpu engine format model)
