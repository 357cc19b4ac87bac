halfweight_test(format SOURCES format_test.cpp quantized_test.cpp three_layer_test.cpp USES format)
