halfweight_test(cpu SOURCES attention_test.cpp elementwise_test.cpp interpreter_test.cpp linear_test.cpp
                memory_test.cpp quantized_test.cpp thread_pool_test.cpp USES cpu)
