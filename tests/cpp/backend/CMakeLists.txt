halfweight_test(backend SOURCES blocks_test.cpp harness.cpp models_test.cpp reference.cpp steps_test.cpp USES backend)
