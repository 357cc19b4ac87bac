halfweight_test(sampling SOURCES rules_test.cpp sampler_test.cpp USES sampling)
target_compile_options(sampling_test PRIVATE -ffp-contract=off)
