halfweight_test(model SOURCES config_test.cpp families_test.cpp model_test.cpp synthetic_test.cpp USES model)
