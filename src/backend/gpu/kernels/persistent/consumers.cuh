// The warps of the persistent kernel that decode and multiply. They run the flat kernel's consumer.
#pragma once

#include "backend/gpu/kernels/gemm/flat_consumer.cuh"
#include "backend/gpu/kernels/persistent/block.cuh"
#include "backend/gpu/kernels/persistent/norm_sums.cuh"

namespace halfweight::gpu::persistent {

/// Takes the place of `TensorSums`, with `mma.sync` for `wgmma`. With only eight tokens that is no slower, and a
/// warp then waits neither for the rest of its warpgroup nor for its last result. Nor does x need a proxy fence.
template <DType T>
struct WarpSums {
  static constexpr int kValues = 4;
  float values[kValues] = {};

  __device__ explicit WarpSums(int tokens) : end_(pair_of_x(tokens, 0)) {}

  /// Adds an item's two words, times the stage's x.
  template <typename Word>
  __device__ __forceinline__ void add(const Word& first, const Word& second, u32 stage_x) {
    Fragment x[2] = {};
    load(x, stage_x);
    multiply(first, x);
    load(x, stage_x + (2 * kSliceBytes));
    multiply(second, x);
  }

  __device__ __forceinline__ void await() {}

  __device__ __forceinline__ void complete() {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] += others_[i];
  }

 private:
  /// Loads a word's two slices. The lanes of absent tokens keep their zeros.
  __device__ __forceinline__ void load(Fragment (&x)[2], u32 slices) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm volatile("{.reg .pred p; setp.ne.u32 p,%5,0; @p ld.shared.v4.u32 {%0,%1,%2,%3},[%4];}"
                   : "+r"(x[i][0]), "+r"(x[i][1]), "+r"(x[i][2]), "+r"(x[i][3])
                   : "r"(slices + (i * kSliceBytes) + part_), "r"(part_ < end_ ? 1 : 0));
    }
  }

  __device__ __forceinline__ void multiply(const DenseWord& a, const Fragment (&x)[2]) {
#pragma unroll
    for (int j = 0; j < format::kStepsPerWord; ++j)
      mma<T>(j % 2 == 0 ? values : others_, a[j], x[j / 2][j % 2 * 2], x[j / 2][(j % 2 * 2) + 1]);
  }

  __device__ __forceinline__ void multiply(const SparseWord<1>& a, const Fragment (&x)[2]) {
    sparse_mma<T, 0>(values, a.slots[0][0], x[0], a.metadata[0]);
    sparse_mma<T, 1>(others_, a.slots[0][1], x[1], a.metadata[0]);
  }

  /// Where in a slice this lane's part lies, and where the last token's part ends.
  u32 part_ = fresh_lane_index() * sizeof(uint4);
  u32 end_;
  /// A second sum, so that an instruction need not wait for the one before it.
  float others_[kValues] = {};
};

template <format::Mask M, format::ValueCode V, DType T>
struct Config : flat::Config<Decoding<M, V, T>, kPersistentTile, true> {
  using Sums = WarpSums<T>;
  static __device__ Sums start_sums(const flat::Work& args) { return Sums(args.tokens); }
};

/// For a grouped codec whose fields are known at compile time. Its decoder then has no branches, so all the loads of an
/// item start together.
template <typename K, format::GroupFields Fields>
struct WithFields : K {
  /// It is for int4, whose tiles are so small that the ring always has room for two items.
  static constexpr bool kLooksAhead = true;

  struct Decoder : K::Decoder {
    __device__ __forceinline__ Decoder(u32 tile, int strip, u32 scratch, format::GroupLayout layout)
        : K::Decoder(tile, strip, scratch, {Fields, layout.records, layout.mask}) {}
  };
};

/// Calls `body(K{})` with the configuration for the task's matrix.
template <DType T, typename Body>
__device__ __forceinline__ void with_config(const Task& task, const Body& body) {
  format::for_each_codec([&]<format::Codec C>() {
    if constexpr (decodes(C) && supports(C, T)) {
      using K = Config<C.mask, C.values, T>;
      constexpr std::size_t kIndex = index_of(C);
      if (task.codec != kIndex) return;
      if constexpr (C.values == format::ValueCode::kInt4) {  // It has the least time for an item.
        using enum format::GroupFields;
        if (task.gemm.matrix.group_layout.fields == kScales) return body(WithFields<K, kScales>{});
        if (task.gemm.matrix.group_layout.fields == kZeroPoints) return body(WithFields<K, kZeroPoints>{});
        body(WithFields<K, kLowParts>{});
      } else {
        body(K{});
      }
    }
  });
}

template <DType T>
__device__ void consume(const Arguments& args, Walker walker, int warp, Progress& progress,
                        const DeferredScales& scales) {
#pragma unroll 1
  for (int i = 0; i < args.count; ++i) {
    const Task& task = args.tasks[i];
    const Split split(task.gemm.schedule);
    const auto scale = [&](float (&values)[4]) {
      if (T == DType::kBFloat16 && task.defers_scale) scales.apply(i, values);
    };
    if (!split.empty()) {
      with_config<T>(task, [&]<typename K>(K) {
        walker.place = flat::consume<K>(task.gemm, walker.ring<K>(task), split.first, split.last, warp, scale);
      });
    }
    if (warp != 0) continue;
    if (split.empty()) {
      // A block with no part in the GEMM waits for its input, or it would poll the sums long before they can come.
      float word = 0;
      for (Deadline deadline; __all_sync(kAllLanes, try_receive(word, task.x)) == 0; deadline.check()) __nanosleep(200);
    }
    if (lane_index() == 0) progress.finish(i);
    sync_warp();
  }
}

}  // namespace halfweight::gpu::persistent
