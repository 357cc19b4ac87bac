// Warps, and what their lanes do together.
//
// A warp is 32 consecutive threads: the formats give a strip to that many. The hardware's own may hold 32 or 64, since
// nothing here reaches past a lane's own 32 or takes a value to be the same beyond them.
#pragma once

#include <cstdint>

#include "backend/gpu/runtime/launch.cuh"

namespace halfweight::gpu {

using u32 = std::uint32_t;
using u64 = std::uint64_t;

inline constexpr int kWarpSize = 32;

#ifdef HALFWEIGHT_HIP
#define HALFWEIGHT_SHUFFLE(kind, value, lane) __shfl##kind(value, lane, kWarpSize)

/// A wavefront's lanes keep step, so only the compiler needs telling.
__device__ inline void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
#else
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;
#define HALFWEIGHT_SHUFFLE(kind, value, lane) __shfl##kind##_sync(kAllLanes, value, lane)

__device__ inline void sync_warp() { __syncwarp(); }
#endif

template <typename T>
__device__ inline T from_lane(T value, int lane) {
  return HALFWEIGHT_SHUFFLE(, value, lane);
}

/// Returns the value of the lane whose index differs from this one's in `bit`.
template <typename T>
__device__ inline T from_partner(T value, int bit) {
  return HALFWEIGHT_SHUFFLE(_xor, value, bit);
}

/// Returns the value of the lane `distance` below. The first `distance` lanes get their own.
template <typename T>
__device__ inline T from_below(T value, int distance) {
  return HALFWEIGHT_SHUFFLE(_up, value, distance);
}

#undef HALFWEIGHT_SHUFFLE

/// For a value that all lanes have: gives it in a form that the compiler keeps in a uniform register.
template <typename T>
__device__ inline T uniform(T value) {
  return from_lane(value, 0);
}

__device__ inline int warp_index() { return uniform(static_cast<int>(threadIdx.x) / kWarpSize); }
__device__ inline int lane_index() { return static_cast<int>(threadIdx.x) % kWarpSize; }

/// Combines the values of the lanes that differ from this one only in the bits from `First` up to `End`.
template <int First, int End, typename T, typename Combine>
__device__ inline T combine_lanes(T value, const Combine& combine) {
#pragma unroll
  for (int bit = First; bit < End; bit *= 2) value = combine(value, from_partner(value, bit));
  return value;
}

template <int First, int End, typename T>
__device__ inline T lanes_total(T value) {
  return combine_lanes<First, End>(value, [](T a, T b) { return a + b; });
}

template <typename T>
__device__ inline T warp_total(T value) {
  return lanes_total<1, kWarpSize>(value);
}

/// The sum over this lane and those below it.
template <typename T>
__device__ inline T running_total(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = from_below(value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

}  // namespace halfweight::gpu
