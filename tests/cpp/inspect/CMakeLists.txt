halfweight_test(inspect SOURCES inspect_test.cpp USES inspect engine)
