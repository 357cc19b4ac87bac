halfweight_test(model SOURCES config_test.cpp families_test.cpp model_test.cpp stacking_test.cpp USES model)
