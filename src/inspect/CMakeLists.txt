halfweight_layer(inspect SOURCES inspect.cpp USES cpu format model)
