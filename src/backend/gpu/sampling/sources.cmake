# Relative to src/backend/gpu. They use the sampling layer.
set(SAMPLING_SOURCES sampling/answer.cpp sampling/sampler.cu)
