halfweight_test(engine SOURCES engine_test.cpp scheduler_test.cpp sizing_test.cpp validation_test.cpp USES engine)
