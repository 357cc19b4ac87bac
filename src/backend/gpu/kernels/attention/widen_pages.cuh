// Copies the pages of a step's prompts from an FP8 cache into a small 16-bit one.
//
// Prefill attention can widen levels as it reads them, but that costs it half of its time again, and a long prompt
// reads each key many times. So such a prompt's keys and values are widened once, here, and attention reads the copy.
// Page i of the copy is entry i of the step's page tables.
#pragma once

#include "backend/gpu/kernels/attention/kv_cache.cuh"

namespace halfweight::gpu {

struct WidenArguments : AttentionArguments {
  const PrefillCounts* counts;
  Half* copy;
};

inline constexpr int kWidenThreads = 128;

/// A block takes a head page at a time, and a thread eight channels of several of its rows.
template <DType T, int D>
__device__ __forceinline__ void widen_head_pages(const WidenArguments& args) {
  constexpr int kRowsAtOnce = kWidenThreads / (D / 8);
  constexpr int kRounds = CacheLayout::kHeadPageRows / kRowsAtOnce;
  const KvCache<CacheType::kFp8> cache(args);
  const CacheLayout copy = args.shape.cache_layout(CacheType::kHalf);
  const int channel = static_cast<int>(threadIdx.x) % (D / 8) * 8;
  const int first_row = static_cast<int>(threadIdx.x) / (D / 8);
  const int head_pages = args.counts->pages * copy.kv_heads;
  await_inputs();
  if (channel >= copy.pitch()) return;
#pragma unroll 1
  for (auto to = static_cast<int>(blockIdx.x); to < head_pages; to += static_cast<int>(gridDim.x)) {
    const int from = cache.head_page(page_at(args.tables, {}, to / copy.kv_heads), to % copy.kv_heads);
    uint2 levels[kRounds];
    int codes[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int row = first_row + (i * kRowsAtOnce);
      levels[i] = load_result(reinterpret_cast<const uint2*>(cache.vector(from, row / kPageTokens, row) + channel));
      codes[i] = load_result(cache.scale(from, row / kPageTokens, row));
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      // A row that was never written may have any code, and must still give numbers.
      constexpr int kLeast = format::CacheScale::of(0).code;
      constexpr int kMost = format::CacheScale::of(format::kLargestCached).code;
      const u32 multiplier = level_multipliers<T, 0, 0>(max(kLeast, min(codes[i], kMost)));
      Half* const row = row_at(args.copy + copy.start(to), first_row + (i * kRowsAtOnce), copy.pitch());
      *reinterpret_cast<uint4*>(row + channel) = widen_eight<T>(levels[i].x, levels[i].y, multiplier);
    }
  }
}

}  // namespace halfweight::gpu
