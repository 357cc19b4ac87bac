halfweight_test(format SOURCES format_test.cpp three_layer_test.cpp USES format)
