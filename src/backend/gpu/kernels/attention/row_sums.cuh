#pragma once

#include <type_traits>

#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/common/primitives.cuh"
#include "format/tile.h"

namespace halfweight::gpu {

/// Where the partial sums of one row of the step lie, in shared memory. Finding them takes several divisions, so a
/// block does that once for each `kOutputs` outputs of the GEMM, which always lie together. It takes the
/// place of `Reduction` for a kernel that reads a whole row.
class RowSums {
 public:
  static HALFWEIGHT_SHARED int entries(const HeadShape& shape) {
    return ceil_div(pitch_of(shape.heads * shape.head_dim) + (2 * pitch_of(shape.kv_heads * shape.head_dim)),
                    +kOutputs);
  }

  /// The whole block calls it.
  __device__ RowSums(const AttentionArguments& args, int row, Terms* table) : sums_(args.qkv), table_(table) {
    for (auto i = static_cast<int>(threadIdx.x); i < entries(args.shape); i += static_cast<int>(blockDim.x)) {
      table[i] = sums_.terms(row, i * kOutputs);
    }
    __syncthreads();
  }

  /// Adds up `Width` consecutive outputs from each of the `outputs` on, with `Depth` partial sums of each in flight.
  template <int Depth, int Runs, int Width>
  __device__ __forceinline__ void add_up(const int (&outputs)[Runs], float (&x)[Runs][Width]) const {
    if (sums_.schedule.sum_type == DType::kBFloat16) {
      add_terms<Half, Depth>(outputs, x);
    } else {
      add_terms<float, Depth>(outputs, x);
    }
    if (sums_.bias == nullptr) return;
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const auto bias = *reinterpret_cast<const Run<float, Width>*>(sums_.bias + outputs[run]);
#pragma unroll
      for (int i = 0; i < Width; ++i) x[run][i] += bias.values[i];
    }
  }

 private:
  static constexpr int kOutputs = format::kTileRows;

  template <typename Element, int Width>
  struct alignas(Width * sizeof(Element)) Run {
    Element values[Width];
  };

  template <typename Element, int Width>
  static __device__ __forceinline__ Run<Element, Width> load(const Element* from) {
    constexpr std::size_t kBytes = Width * sizeof(Element);
    using Words = std::conditional_t<kBytes == 4, u32, std::conditional_t<kBytes == 8, uint2, uint4>>;
    const Words words = load_result(reinterpret_cast<const Words*>(from));
    Run<Element, Width> run;
    memcpy(&run, &words, kBytes);
    return run;
  }
  static __device__ float widen(float value) { return value; }
  static __device__ float widen(Half value) { return widen_half(value, DType::kBFloat16); }

  template <typename Element, int Depth, int Runs, int Width>
  __device__ __forceinline__ void add_terms(const int (&outputs)[Runs], float (&x)[Runs][Width]) const {
    const Element* first[Runs];
    int counts[Runs];
    int longest = 0;
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const Terms terms = table_[static_cast<unsigned>(outputs[run]) / kOutputs];
      first[run] = reinterpret_cast<const Element*>(sums_.data) + (terms.first - sums_.data) +
                   (static_cast<unsigned>(outputs[run]) % kOutputs);
      counts[run] = terms.count;
      longest = max(longest, terms.count);
    }
    // A term that an output lacks is loaded as its last one, since ptxas does not overlap loads that have conditions.
    const auto add_from = [&](int done, bool starts) {
      Run<Element, Width> loaded[Runs][Depth];
#pragma unroll
      for (int i = 0; i < Runs * Depth; ++i) {
        const int term = starts && i % Depth == 0 ? 0 : min(done + (i % Depth), counts[i / Depth] - 1);
        loaded[i / Depth][i % Depth] =
            load<Element, Width>(row_at(first[i / Depth], term, sums_.schedule.term_stride()));
      }
#pragma unroll
      for (int i = 0; i < Runs * Depth * Width; ++i) {
        const int run = i / Width / Depth;
        const int term = i / Width % Depth;
        const float value = widen(loaded[run][term].values[i % Width]);
        float& sum = x[run][i % Width];
        sum = starts && term == 0 ? value : fmaf(value, done + term < counts[run] ? 1.0F : 0.0F, sum);
      }
    };
    add_from(0, true);
#pragma unroll 1
    for (int done = Depth; done < longest; done += Depth) add_from(done, false);
  }

  const PartialSums& sums_;
  const Terms* table_;
};

}  // namespace halfweight::gpu
