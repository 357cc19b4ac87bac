#pragma once

#include <type_traits>

#include "backend/gpu/kernels/common/primitives.cuh"
#include "backend/gpu/kernels/gemm/partial_sums.h"
#ifndef HALFWEIGHT_PORTABLE
#include "backend/gpu/kernels/sync/mailbox.cuh"
#endif

namespace halfweight::gpu {

/// The portable kernels never wait for each other, and need only this declaration.
class Deadline;

#ifndef HALFWEIGHT_HIP  // HIP's vectors have these operators already.
__device__ inline void operator+=(float2& a, float2 b) { a.x += b.x, a.y += b.y; }
__device__ inline void operator+=(float4& a, float4 b) { a.x += b.x, a.y += b.y, a.z += b.z, a.w += b.w; }
__device__ inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
#endif

/// Two or four bfloat16 sums.
__device__ inline float2 widen_sums(u32 pair) { return widen_pair<DType::kBFloat16>(pair); }
__device__ inline float4 widen_sums(uint2 pairs) {
  return {widen_sums(pairs.x).x, widen_sums(pairs.x).y, widen_sums(pairs.y).x, widen_sums(pairs.y).y};
}

/// Adds up `Count` vectors of a GEMM's consecutive outputs. `locate` does the index arithmetic, and belongs before
/// `await_inputs`. `add_up` then has `Depth` loads in flight for each, so that it usually takes one trip to L2. If
/// `Persistent`, it repeats the loads until every partial sum has the expected tag.
template <typename Vector, int Count, int Depth, bool Persistent = false>
class Reduction {
 public:
  /// An output that is never located stays zero.
  __device__ __forceinline__ void locate(int i, const PartialSums& partials, int token, int row) {
    terms_[i] = partials.terms(token, row);
    longest_ = max(longest_, terms_[i].count);
    if (partials.bias != nullptr) sums_[i] = *reinterpret_cast<const Vector*>(partials.bias + row);
  }

  /// Only the first `Used` outputs can have been located.
  template <int Used = Count>
  __device__ __forceinline__ void add_up(const PartialSums& partials) {
    if constexpr (!Persistent) {
      if (partials.schedule.sum_type == DType::kBFloat16) return add_up_bfloat16<Used>(partials);
    }
    const int stride = partials.schedule.term_stride();
    [[maybe_unused]] std::conditional_t<Persistent, Deadline, bool> deadline{};
#pragma unroll 1
    for (int done = 0; done < longest_;) {
      Vector loaded[Used][Depth] = {};
#pragma unroll
      for (int i = 0; i < Used * Depth; ++i) {
        const Terms& terms = terms_[i / Depth];
        const int term = done + (i % Depth);
        const auto* from = reinterpret_cast<const Vector*>(terms.first + (term * stride));
        if constexpr (Persistent) {
          loaded[i / Depth][i % Depth] = tagged_zero<Vector>(partials.tag);
          peek(loaded[i / Depth][i % Depth], from, term < terms.count);
        } else if (term < terms.count) {
          loaded[i / Depth][i % Depth] = load_result(from);
        }
      }
      u32 late = 0;
      if constexpr (Persistent) {
#pragma unroll
        for (int i = (Used * Depth) - 1; i >= 0; --i) late |= untagged(loaded[i / Depth][i % Depth], partials.tag);
        // A retry goes round the same loop as the next batch does, or every address would stay in registers.
        done += opaque(late) % 2 == 0 ? Depth : 0;
      } else {
        done += Depth;
      }
      // Adds the last load first. Otherwise the compiler would start adding, and so waiting, before all are issued.
#pragma unroll
      for (int i = (Used * Depth) - 1; i >= 0; --i) {
        if (late % 2 == 0) sums_[i / Depth] += loaded[i / Depth][i % Depth];
      }
      if constexpr (Persistent) {
        if (late % 2 != 0) deadline.check();
      }
    }
  }

  __device__ Vector operator[](int i) const { return sums_[i]; }

 private:
  using Pairs = std::conditional_t<sizeof(Vector) == sizeof(float4), uint2, u32>;

  /// Such sums come from GEMMs of many tokens, which have few splits.
  template <int Used>
  __device__ __forceinline__ void add_up_bfloat16(const PartialSums& partials) {
    constexpr int kDepth = Depth < 4 ? Depth : 4;
    const auto* const data = reinterpret_cast<const Half*>(partials.data);
#pragma unroll 1
    for (int done = 0; done < longest_; done += kDepth) {
      Pairs loaded[Used][kDepth] = {};
#pragma unroll
      for (int i = 0; i < Used * kDepth; ++i) {
        const Terms& terms = terms_[i / kDepth];
        const int term = done + (i % kDepth);
        if (term >= terms.count) continue;
        const Half* from = data + (terms.first - partials.data) + (term * partials.schedule.term_stride());
        loaded[i / kDepth][i % kDepth] = load_result(reinterpret_cast<const Pairs*>(from));
      }
#pragma unroll
      for (int i = (Used * kDepth) - 1; i >= 0; --i) sums_[i / kDepth] += widen_sums(loaded[i / kDepth][i % kDepth]);
    }
  }

  Terms terms_[Count] = {};
  Vector sums_[Count] = {};
  int longest_ = 0;
};

}  // namespace halfweight::gpu
