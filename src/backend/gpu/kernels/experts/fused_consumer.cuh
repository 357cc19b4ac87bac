// The consumer warps of fused_experts.cu. Each takes one strip of its worker's tiles, and keeps step with no other.
#pragma once

#include <utility>
#include <variant>

#include "backend/gpu/kernels/experts/fused_inputs.cuh"
#include "backend/gpu/kernels/gemm/activation.cuh"
#include "backend/gpu/kernels/gemm/bitmap_scan.cuh"

namespace halfweight::gpu::fused {

/// A warp's sums for 16 rows and a chunk. Value i belongs to row lane / 4 + i / 2 * 8, and to the chunk's row
/// lane % 4 * 2 + i % 2.
using Sums = float[4];

/// Adds half a word's products. `b` has those 32 columns of the input.
template <DType T>
__device__ __forceinline__ void multiply_half(Sums& sums, const DenseWord& a, int half, const Fragment& b) {
  mma<T>(sums, a[2 * half], b[0], b[1]);
  mma<T>(sums, a[(2 * half) + 1], b[2], b[3]);
}

template <DType T>
__device__ __forceinline__ void multiply_half(Sums& sums, const SparseWord<1>& a, int half, const Fragment& b) {
  if (half == 0) return sparse_mma<T, 0>(sums, a.slots[0][0], b, a.metadata[0]);
  sparse_mma<T, 1>(sums, a.slots[0][1], b, a.metadata[0]);
}

template <typename K>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Block& block, u32 input, int warp)
      : args_(args),
        block_(block),
        input_(input),
        worker_(warp / format::kStrips),
        strip_(warp % format::kStrips),
        ring_(args, block, worker_) {}

  /// Multiplies the worker's share, a run at a time. A run is what the share has of one row of tiles.
  __device__ __forceinline__ void multiply(int gemm) {
    const Stack& stack = args_.stacks[gemm];
    const int chunks = count_chunks(args_, block_);
    const Share share = share_of(stack, chunks, worker_);
    const int columns = stack.matrix.tiles_per_row;
    const int first_chunk = first_down_chunk(args_, chunks);
    auto chunk = static_cast<int>(static_cast<u32>(share.first) / stack.expert_tiles);
    auto tile_row = static_cast<int>(static_cast<u32>(share.first - (chunk * stack.expert_tiles)) / columns);
    int column = share.first - (chunk * stack.expert_tiles) - (tile_row * columns);
    await_once(block_.barriers.listed);
#pragma unroll 1
    for (int left = share.last - share.first; left > 0; column = 0) {
      const int tiles = min(left, columns - column);
      int lane = fresh_lane_index();
      const int row = (tile_row * format::kTileRows) + (strip_ * format::kStepSize);
      const int stack_row =
          (block_.chunks.experts[chunk] * stack.expert_tile_rows * format::kTileRows) + row + (lane / 4);
      float scales[2] = {1, 1};
      float bias[2] = {};
      if constexpr (K::kHasRowScales) {
        scales[0] = __ldg(stack.matrix.scales + stack_row), scales[1] = __ldg(stack.matrix.scales + stack_row + 8);
      }
      if (stack.bias != nullptr && column == 0) {
        bias[0] = __ldg(stack.bias + stack_row), bias[1] = __ldg(stack.bias + stack_row + 8);
      }
      const bool is_narrow = kHasNarrow && uniform(u32{block_.chunks.choices[chunk][kNarrowRows]}) == kNoChoice;
      Sums sums;
      accumulate(gemm, tiles, input_for(gemm, chunk, first_chunk, is_narrow, lane) + (column * kTileRowBytes),
                 is_narrow, sums);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(sums[i], scales[i / 2], bias[i / 2]);
      lane = fresh_lane_index();
      const bool has_sums = block_.chunks.choices[chunk][lane % 4 * 2] != kNoChoice;
      if (column > 0) {
        send_sums(gemm, sums, has_sums, lane, column <= worker_ * share.length);
      } else {
        if (tiles < columns) collect_sums(gemm, columns - tiles, share.length, sums, has_sums, lane);
        if (row < stack.pitch)
          gemm == kUp ? send_activations(chunk, row, sums, lane) : write_terms(chunk, row, sums, lane);
      }
      left -= tiles;
      if (++tile_row == stack.expert_tile_rows) tile_row = 0, ++chunk;
    }
  }

 private:
  using Decoder = typename K::Decoder;
  static_assert(Decoder::kScratchBytes == 0);
  /// Decoding is bound by shared memory, so a chunk of up to this many rows loads its input in a quarter of the
  /// accesses. Column 2 * n + r of the B operand then holds row r's step n of each word, and that step has sums of its
  /// own, of which only those columns count.
  static constexpr int kNarrowRows = 2;
  static constexpr bool kHasNarrow = std::is_same_v<typename Decoder::Word, DenseWord>;
  static constexpr int kTileRowBytes = format::kTileColumns * sizeof(Half);

  /// Returns the address that this lane gives `load_matrices` for a row's first tile. A row that the chunk lacks
  /// repeats its first, and those sums are dropped.
  __device__ __forceinline__ u32 input_for(int gemm, int chunk, int first_chunk, bool is_narrow, int lane) const {
    const std::uint16_t* const choices = block_.chunks.choices[chunk];
    int row = is_narrow ? lane % kNarrowRows : lane % kChunkRows;
    if (choices[row] == kNoChoice) row = 0;
    row = gemm == kUp ? block_.chunks.tokens[choices[row]] : ((chunk - first_chunk) * rows_per_chunk(args_)) + row;
    const int matrix = lane / kChunkRows;
    const int step = is_narrow ? (lane % kChunkRows / kNarrowRows) + (matrix / 2 * format::kStepsPerWord) : matrix / 2;
    return input_ + (row * input_row_bytes(args_.stacks[gemm].matrix.tiles_per_row)) +
           (((2 * step) + (matrix % 2)) * sizeof(uint4));
  }

  __device__ __forceinline__ auto tile_decoder(format::GroupLayout layout) const {
    if constexpr (is_bitmap(K::kCodec)) {
      // Only the 12-bit code has the registers to scan both words first.
      constexpr int kEarly = K::kCodec.values == format::ValueCode::kBits12 ? format::kWords : 1;
      return TensorScanDecoder<Decoder, kEarly>(ring_.tile(), strip_, scan_);
    } else {
      return Decoder(ring_.tile(), strip_, 0, layout);
    }
  }

  /// A tile is decoded before its input is awaited, which hides some of the wait for the activations.
  __device__ __forceinline__ void accumulate(int gemm, int tiles, u32 x, bool is_narrow, Sums& total) {
    const format::GroupLayout layout = args_.stacks[gemm].matrix.group_layout;
    const u32 has_input = shared_address(&block_.barriers.has_input[gemm]);
    Sums sums[format::kStepsPerWord] = {};
    bool awaits_input = true;
#pragma unroll 1
    for (; tiles > 0; --tiles, x += kTileRowBytes) {
      await_phase_watched<true>(ring_.full(), ring_.parity());
      const auto decoder = tile_decoder(layout);
      typename Decoder::Word words[format::kWords];
      decoder.decode(0, words[0]);
      decoder.decode(1, words[1]);
      if (std::exchange(awaits_input, false)) await_phase_watched<true>(has_input, 0);
      Fragment b;
      load_matrices(b, x);
      if (is_narrow) {
        if constexpr (kHasNarrow) {
#pragma unroll
          for (int i = 0; i < format::kSteps; ++i)
            mma<K::kType>(sums[i % 4], words[i / 4][i % 4], b[i / 4 * 2], b[(i / 4 * 2) + 1]);
        }
      } else {
#pragma unroll
        for (int i = 0; i < 2 * format::kWords; ++i) {
          if (i > 0) load_matrices(b, x + (i * kTileRowBytes / 4));
          multiply_half<K::kType>(sums[i], words[i / 2], i % 2, b);
        }
      }
      if (lane_index() == 0) arrive(ring_.empty());
      ring_.advance();
    }
    const int part = fresh_lane_index() % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto valid = [&](int step) { return !is_narrow || part == step ? sums[step][i] : 0; };
      total[i] = (valid(0) + valid(1)) + (valid(2) + valid(3));
    }
    if (!is_narrow) return;
#pragma unroll
    for (float& sum : total) sum = lanes_total<1, 4>(sum);
  }

  /// A thread's place among a worker's sums. Those of a chunk's first two rows lie together.
  __device__ int place(int lane) const { return (strip_ * kWarpSize) + (lane % 4 * 8) + (lane / 4); }

  /// `worker` counts from the block's first.
  __device__ uint4* mailbox(int gemm, int worker, int lane) const {
    return row_at(reinterpret_cast<uint4*>(args_.mailboxes), (((gemm * gridDim.x) + blockIdx.x) * kWorkers) + worker,
                  kTileThreads) +
           place(lane);
  }

  /// Hands the sums to the worker that starts the row. It `is_near` if it belongs to the same block.
  __device__ __forceinline__ void send_sums(int gemm, const Sums& sums, bool has_sums, int lane, bool is_near) const {
    if (is_near) {
      block_.sums[worker_ - 1][place(lane)] = {sums[0], sums[1], sums[2], sums[3]};
      arrive_as_warp(block_.barriers.summed[gemm][worker_]);
    } else if (has_sums) {
      send_exact(mailbox(gemm, worker_, lane), sums);
    }
  }

  /// Adds the sums for the row's remaining `columns`, from the next workers, whose shares have this `length`.
  __device__ __forceinline__ void collect_sums(int gemm, int columns, int length, Sums& sums, bool has_sums,
                                               int lane) const {
    constexpr int kAtOnce = 3;
    const auto sends = [&](int worker) { return (worker - worker_ - 1) * length < columns; };
    const auto add = [&](float4 part) { sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w; };
#pragma unroll 1
    for (int first = kWorkers; sends(first); first += kAtOnce) {
      uint4* const box = mailbox(gemm, first, lane);
      uint4 parts[kAtOnce] = {};
      for (Deadline deadline;; deadline.check()) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) peek(parts[i], box + (i * kTileThreads), has_sums && sends(first + i));
        if (__all_sync(kAllLanes, all_arrived(parts))) break;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (has_sums && sends(first + i)) empty(box + (i * kTileThreads));
        add(reinterpret_cast<const float4&>(parts[i]));
      }
    }
#pragma unroll 1
    for (int worker = worker_ + 1; worker < kWorkers && sends(worker); ++worker) {
      await_once(block_.barriers.summed[gemm][worker]);
      add(block_.sums[worker - 1][place(lane)]);
    }
    sync_warp();
  }

  /// A transposition gives each lane two consecutive channels of one of the chunk's rows.
  __device__ __forceinline__ void send_activations(int chunk, int row, const Sums& sums, int lane) const {
    const u32 pair = transpose(
        pack_halves(gated(args_.activation, sums[0], sums[2]), gated(args_.activation, sums[1], sums[3]), K::kType));
    const u32 choice = block_.chunks.choices[chunk][lane / 4];
    Half* const to = row_at(args_.handover.activations, choice, args_.handover.pitch) + (row / 2) + (lane % 4 * 2);
    if (choice != kNoChoice) send(reinterpret_cast<u32*>(to), pair);
  }

  __device__ __forceinline__ void write_terms(int chunk, int row, const Sums& sums, int lane) const {
    const int pitch = args_.stacks[kDown].pitch;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 choice = block_.chunks.choices[chunk][(lane % 4 * 2) + i];
      if (choice == kNoChoice) continue;
      float* const to = row_at(args_.terms, block_.chunks.terms[choice], pitch) + row + (lane / 4);
      to[0] = block_.chunks.weights[choice] * sums[i];
      if (row + 8 < pitch) to[8] = block_.chunks.weights[choice] * sums[2 + i];
    }
  }

  const Arguments& args_;
  Block& block_;
  u32 input_;
  int worker_;
  int strip_;
  Ring ring_;
  std::conditional_t<is_bitmap(K::kCodec), BitmapScan, std::monostate> scan_;
};

}  // namespace halfweight::gpu::fused
