#pragma once

namespace halfweight::gpu {

__device__ inline float gated(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

/// ReLU, in which a NaN stays a NaN.
__device__ inline float rectified(float value) { return value < 0 ? 0 : value; }

}  // namespace halfweight::gpu
