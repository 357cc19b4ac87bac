// The kernels of routing.h, which every kernel set uses.
//
// The sort is a counting sort in which no block waits for another. A block takes a few tokens, and counts all choices
// of the step for itself. The counts tell it the rows of its own choices, whatever order the blocks run in.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/experts/choose.cuh"
#include "backend/gpu/kernels/gemm/reduce.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kChooseThreads = 128;
constexpr int kSortThreads = 256;
constexpr int kCombineThreads = 64;
/// The values in a 16-byte access.
constexpr int kPieceValues = sizeof(uint4) / sizeof(Half);
/// A router has so few rows that each column of its tiles is a split. A hidden size of 2048 gives this many.
constexpr int kLogitDepth = 16;

__global__ void __launch_bounds__(kChooseThreads) choose(const RouteArguments args) {
  extern __shared__ uint4 memory[];
  release_next_kernel();
  const auto token = static_cast<int>(blockIdx.x);
  const Ranking ranking(memory, args.shape.experts);
  const bool pads = is_padding(args, token);
  for (int first = 2 * static_cast<int>(threadIdx.x); first < args.shape.experts; first += 2 * kChooseThreads) {
    Reduction<float2, 1, kLogitDepth> logits;
    logits.locate(0, args.logits, token, first);
    await_inputs();
    logits.add_up(args.logits);
    ranking.set_logit(first, logits[0].x);
    if (first + 1 < args.shape.experts) ranking.set_logit(first + 1, logits[0].y);
  }
  rank_experts(args.shape.experts, ranking);
  write_choices(args, token, pads, ranking);
}

struct SortArguments : RouteArguments {
  int block_tokens;
};

/// Counts each expert's choices: in `before` those ahead of `first_choice`, and in `after` the others.
__device__ void count_choices(const RouteArguments& args, int first_choice, int* before, int* after) {
  const int choices = args.shape.choices();
#pragma unroll 4
  for (int first = kChoicesAtOnce * static_cast<int>(threadIdx.x); first < choices;
       first += kChoicesAtOnce * kSortThreads) {
    const uint4 loaded = load_result(reinterpret_cast<const uint4*>(args.routing.experts + first));
    const u32 pairs[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      const u32 expert = (pairs[i / 2] >> (i % 2 * 16)) & 0xFFFFU;
      if (first + i < choices && expert != kNoExpert)
        atomicAdd((first + i < first_choice ? before : after) + expert, 1);
    }
  }
}

/// One warp adds each expert's first row to `before`. That of the first block also lists the chunks.
__device__ void lay_out_rows(const RouteArguments& args, int* before, const int* after) {
  const Routing& routing = args.routing;
  const int most = args.shape.chunk_rows;
  int rows_so_far = 0;
  int chunks_so_far = 0;
  for (int expert = lane_index(); expert < round_up(args.shape.experts, kWarpSize); expert += kWarpSize) {
    const bool exists = expert < args.shape.experts;
    const int rows = exists ? before[expert] + after[expert] : 0;
    const int chunks = ceil_div(rows, most);
    const int first_row = rows_so_far + running_total(rows) - rows;
    const int first_chunk = chunks_so_far + running_total(chunks) - chunks;
    rows_so_far = from_lane(first_row + rows, kWarpSize - 1);
    chunks_so_far = from_lane(first_chunk + chunks, kWarpSize - 1);
    if (exists) before[expert] += first_row;
    if (exists && blockIdx.x == 0) {
      routing.first_rows[expert] = first_row;
      // Decoding alone bounds a short chunk, and arithmetic a long one, so chunks of equal length are the fastest.
      const int each = min(most, round_up(ceil_div(rows, max(chunks, 1)), kChunkStep));
      for (int i = 0; i < chunks; ++i) {
        routing.chunks[first_chunk + i] = {.first_row = first_row + (i * each),
                                           .expert = static_cast<std::int16_t>(expert),
                                           .rows = static_cast<std::int16_t>(min(each, rows - (i * each)))};
      }
    }
  }
  if (blockIdx.x == 0) routing.first_rows[args.shape.experts] = rows_so_far, *routing.chunk_count = chunks_so_far;
}

/// Copies some tokens to the `rows` of their choices.
__device__ void gather_rows(const RouteArguments& args, int first_token, int tokens, const int* rows) {
  constexpr int kAtOnce = 4;
  const int row_pieces = args.pitch / kPieceValues;
  const int pieces = tokens * row_pieces;
  const auto* const from = reinterpret_cast<const uint4*>(row_at(args.x, first_token, args.pitch));
  for (auto first = static_cast<int>(threadIdx.x); first < pieces; first += kAtOnce * kSortThreads) {
    uint4 loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) loaded[i] = load_result(from + min(first + (i * kSortThreads), pieces - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int piece = first + (i * kSortThreads);
      if (piece >= pieces) break;
      const int* const own = rows + (piece / row_pieces * args.shape.chosen);
      uint4* const to = reinterpret_cast<uint4*>(args.gathered) + (piece % row_pieces);
      for (int slot = 0; slot < args.shape.chosen && own[slot] >= 0; ++slot)
        *row_at(to, own[slot], row_pieces) = loaded[i];
    }
  }
}

__global__ void __launch_bounds__(kSortThreads) sort(const SortArguments args) {
  extern __shared__ int counts[];
  __shared__ std::uint16_t experts[kSortThreads];
  __shared__ int rows[kSortThreads];
  release_next_kernel();
  const RoutingShape& shape = args.shape;
  int* const before = counts;
  int* const after = before + shape.experts;
  const auto thread = static_cast<int>(threadIdx.x);
  for (int i = thread; i < 2 * shape.experts; i += kSortThreads) before[i] = 0;
  const int first_token = static_cast<int>(blockIdx.x) * args.block_tokens;
  const int tokens = min(args.block_tokens, shape.tokens - first_token);
  const int choice = (first_token * shape.chosen) + thread;
  const bool has_choice = thread < tokens * shape.chosen;
  __syncthreads();

  await_inputs();
  const std::uint16_t expert = has_choice ? load_result(args.routing.experts + choice) : kNoExpert;
  const float weight = has_choice ? load_result(args.routing.weights + choice) : 0;
  count_choices(args, first_token * shape.chosen, before, after);
  experts[thread] = expert;
  __syncthreads();
  if (thread < kWarpSize) lay_out_rows(args, before, after);
  __syncthreads();
  if (has_choice) {
    int row = -1;
    if (expert != kNoExpert) {
      row = before[expert];
      for (int earlier = 0; earlier < thread; ++earlier) row += experts[earlier] == expert ? 1 : 0;
      args.routing.terms[row] = {.index = (choice % shape.chosen * shape.tokens) + (choice / shape.chosen),
                                 .weight = weight};
    }
    args.routing.rows[choice] = rows[thread] = row;
  }
  __syncthreads();
  if (args.gathered != nullptr) gather_rows(args, first_token, tokens, rows);
}

/// A thread takes eight channels of a token.
__global__ void __launch_bounds__(kCombineThreads) combine(const CombineArguments args) {
  constexpr int kAtOnce = 8;
  release_next_kernel();
  const int channel = kPieceValues * static_cast<int>((blockIdx.y * kCombineThreads) + threadIdx.x);
  if (channel >= args.pitch) return;
  const int end = (static_cast<int>(blockIdx.x) + 1) * args.shape.chosen;
  await_inputs();
  float sums[kPieceValues] = {};
  for (int first = end - args.shape.chosen; first < end; first += kAtOnce) {
    int rows[kAtOnce];
    float weights[kAtOnce];
    uint4 pieces[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      rows[i] = first + i < end ? load_result(args.routing.rows + first + i) : -1;
      weights[i] = first + i < end ? load_result(args.routing.weights + first + i) : 0;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      pieces[i] = uint4{0, 0, 0, 0};
      if (rows[i] >= 0)
        pieces[i] = load_result(reinterpret_cast<const uint4*>(row_at(args.rows, rows[i], args.pitch) + channel));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const u32 pairs[] = {pieces[i].x, pieces[i].y, pieces[i].z, pieces[i].w};
#pragma unroll
      for (int j = 0; j < kPieceValues; ++j) {
        sums[j] = fmaf(weights[i], widen_half(pairs[j / 2] >> (j % 2 * 16), args.dtype), sums[j]);
      }
    }
  }
  if (args.rounds) {
    const auto pair = [&](int first) { return pack_halves(sums[first], sums[first + 1], DType::kBFloat16); };
    Half* const out = row_at(reinterpret_cast<Half*>(args.out), blockIdx.x, args.pitch) + channel;
    *reinterpret_cast<uint4*>(out) = {pair(0), pair(2), pair(4), pair(6)};
    return;
  }
  auto* const out = reinterpret_cast<float4*>(row_at(args.out, blockIdx.x, args.pitch) + channel);
  out[0] = {sums[0], sums[1], sums[2], sums[3]};
  out[1] = {sums[4], sums[5], sums[6], sums[7]};
}

}  // namespace

void launch_choose(const RouteArguments& args, Stream stream) {
  const RoutingShape& shape = args.shape;
  launch<choose>({.blocks = dim3(shape.tokens),
                  .threads = kChooseThreads,
                  .shared_bytes = static_cast<std::size_t>(Ranking::bytes(shape.experts))},
                 stream, args);
}

void launch_sort(const RouteArguments& args, Stream stream) {
  const RoutingShape& shape = args.shape;
  const int block_tokens =
      std::min(ceil_div(shape.tokens, stream.device().multiprocessors), kSortThreads / shape.chosen);
  launch<sort>({.blocks = dim3(ceil_div(shape.tokens, block_tokens)),
                .threads = kSortThreads,
                .shared_bytes = 2 * sizeof(int) * shape.experts},
               stream, SortArguments{args, block_tokens});
}

void launch_combine(const CombineArguments& args, Stream stream) {
  const dim3 blocks(args.shape.tokens, ceil_div(args.pitch, kPieceValues * kCombineThreads));
  launch<combine>({.blocks = blocks, .threads = kCombineThreads}, stream, args);
}

}  // namespace halfweight::gpu
