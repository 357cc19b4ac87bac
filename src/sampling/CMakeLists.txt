halfweight_layer(sampling SOURCES sampler.cpp USES base)
# See exact_math.h.
target_compile_options(halfweight_sampling PRIVATE -ffp-contract=off)
