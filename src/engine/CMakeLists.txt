halfweight_layer(engine SOURCES engine.cpp scheduler.cpp sequence.cpp sizing.cpp validation.cpp USES backend)
