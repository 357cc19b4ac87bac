#pragma once

#include "backend/gpu/linear/product.h"

namespace halfweight::gpu {

__device__ inline void operator+=(float2& a, float2 b) { a.x += b.x, a.y += b.y; }
__device__ inline void operator+=(float4& a, float4 b) { a.x += b.x, a.y += b.y, a.z += b.z, a.w += b.w; }

/// Sums `Count` vectors of consecutive outputs of a product. `locate` does the index arithmetic, and belongs before
/// `await_inputs`; `finish` then has `Depth` loads in flight for each, so that it usually takes one trip to L2.
template <typename Vector, int Count, int Depth>
class Reduction {
 public:
  /// An output that is never located stays zero.
  __device__ __forceinline__ void locate(int i, const Product& product, int token, int row) {
    terms_[i] = product.terms(token, row);
    longest_ = max(longest_, terms_[i].count);
    if (product.bias != nullptr) sums_[i] = *reinterpret_cast<const Vector*>(product.bias + row);
  }

  /// Only the first `Used` outputs can have been located.
  template <int Used = Count>
  __device__ __forceinline__ void finish(const Product& product) {
    const int stride = product.split.term_stride();
#pragma unroll 1
    for (int done = 0; done < longest_; done += Depth) {
      Vector loaded[Used][Depth] = {};
#pragma unroll
      for (int i = 0; i < Used * Depth; ++i) {
        const Terms& terms = terms_[i / Depth];
        const int term = done + (i % Depth);
        if (term < terms.count) {
          loaded[i / Depth][i % Depth] = __ldcg(reinterpret_cast<const Vector*>(terms.first + (term * stride)));
        }
      }
      // Last first: in load order, the compiler would start adding, and so waiting, before it has issued every load.
#pragma unroll
      for (int i = (Used * Depth) - 1; i >= 0; --i) sums_[i / Depth] += loaded[i / Depth][i % Depth];
    }
  }

  __device__ Vector operator[](int i) const { return sums_[i]; }

 private:
  Terms terms_[Count] = {};
  Vector sums_[Count] = {};
  int longest_ = 0;
};

}  // namespace halfweight::gpu
