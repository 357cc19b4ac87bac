halfweight_test(format SOURCES format_test.cpp fp8_cache_test.cpp quantized_test.cpp three_layer_test.cpp USES format)
