// Causal attention for segments of several tokens, in two kernels: one finishes every token's heads and fills the
// cache; the other is FlashAttention over the cache's pages.
//
// In the second, a block takes one head and up to 128 tokens.
// Warps. Two consumer warpgroups take 64 tokens each, and drift apart, so that one's softmax hides behind the other's
// products. One producer warp follows the page table.
// Shared memory. A ring of tiles: keys, then values, each as swizzled boxes of 64 channels with a row for each key.
// Barriers. A stage's `full` counts the producer and the bytes; its `empty` counts the consumer warps.
#include "backend/gpu/attention/heads.cuh"
#include "backend/gpu/attention/softmax.cuh"
#include "backend/gpu/ptx/shared.cuh"
#include "backend/gpu/ptx/wgmma.cuh"
#include "backend/gpu/runtime/tensor_map.h"

namespace halfweight::gpu {
namespace {

constexpr int kGroups = 2;
constexpr int kConsumerWarps = 4 * kGroups;
constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
constexpr int kStages = 3;
static_assert(kPrefillItemTokens == 16 * kConsumerWarps);

template <int D>
struct Tile {
  /// The widest heads leave few registers for scores.
  static constexpr int kKeys = D <= 128 ? 128 : 32;
  static constexpr int kPages = kKeys / kPageTokens;
  static constexpr int kBoxes = D / kBoxColumns;
  static constexpr int kBoxBytes = kKeys * kSwizzleBytes;
  static constexpr int kValuesAt = kBoxes * kBoxBytes;
  static constexpr int kBytes = 2 * kValuesAt;
};

struct Arguments : AttentionArguments {
  int first_row;
  CUtensorMap cache_map;
};

__device__ Half* query_of(const AttentionArguments& args, int row, int head) {
  return row_at(args.queries, (row * args.shape.heads) + head, pitch_of(args.shape.head_dim));
}

template <DType T, int D>
__global__ void __launch_bounds__(kHeadThreads) build_heads(const __grid_constant__ Arguments args) {
  __shared__ HeadVectors<D> vectors;
  release_next_kernel();
  const int row = args.first_row + static_cast<int>(blockIdx.x);
  const TokenRow token = args.tables.rows[row];
  const Team team(args.shape, static_cast<int>(blockIdx.y));
  Half* const key = cached_key(args, token, token.position, team.kv_head);
  HeadBuilder<T, D, 2> builder(args, vectors, team, row, token.position, team.leads ? key : nullptr);
  await_inputs();
  builder.finish();
  const int pieces = pitch_of(args.shape.head_dim) / 8;
  for (auto i = static_cast<int>(threadIdx.x); i < team.heads * pieces; i += kHeadThreads) {
    reinterpret_cast<uint4*>(query_of(args, row, team.first_head))[i] =
        reinterpret_cast<const uint4*>(vectors.finished[kFirstQueryVector + (i / pieces)])[i % pieces];
  }
  // The rest of a segment's last page may hold anything, and a weight of zero would not cancel a NaN.
  if (!team.leads || (blockIdx.x + 1 < gridDim.x && args.tables.rows[row + 1].pages == token.pages)) return;
  auto* rest = reinterpret_cast<uint4*>(key) + ((kPageTokens + 1) * pieces);
  const int count = (kPageTokens - 1 - (token.position % kPageTokens)) * pieces;
  for (auto i = static_cast<int>(threadIdx.x); i < count; i += kHeadThreads) rest[i] = {};
}

/// What a block works on.
template <int D>
struct Work {
  PrefillItem item;
  TokenRow token;
  int window;
  int first_key;
  int end_key;
  u32 tiles;
  u32 barriers;

  __device__ int turns() const { return ceil_div(end_key - first_key, +Tile<D>::kKeys); }
  __device__ int key(int turn) const { return first_key + (turn * Tile<D>::kKeys); }
  __device__ u32 tile(int turn) const { return tiles + (turn % kStages * Tile<D>::kBytes); }
  __device__ u32 full(int turn) const { return barriers + (turn % kStages * kBarrierBytes); }
  __device__ u32 empty(int turn) const { return full(turn) + (kStages * kBarrierBytes); }
  static __device__ u32 parity(int turn) { return turn / kStages % 2; }
};

/// A lane fetches the keys or the values of one page. Past the segment's end it repeats the last page, which is masked.
template <int D>
__device__ void produce(const Arguments& args, const Work<D>& work) {
  using Layout = Tile<D>;
  const int lane = lane_index();
  const int kv_head = static_cast<int>(blockIdx.x) / args.shape.group();
  for (int turn = 0; turn < work.turns(); ++turn) {
    const int key = min(work.key(turn) + (lane / 2 * kPageTokens), work.end_key - 1);
    const int page = (args.tables.pages[work.token.pages + (key / kPageTokens)] * args.shape.kv_heads) + kv_head;
    await_phase(work.empty(turn), work.parity(turn) ^ 1U);
    if (lane == 0) arrive_expecting(work.full(turn), Layout::kBytes);
    __syncwarp();
    if (lane < 2 * Layout::kPages) {
      const u32 to = work.tile(turn) + (lane % 2 * Layout::kValuesAt) + (lane / 2 * kPageTokens * kSwizzleBytes);
#pragma unroll
      for (int box = 0; box < Layout::kBoxes; ++box) {
        copy_box(to + (box * Layout::kBoxBytes), args.cache_map, {box * kBoxColumns, lane % 2 * kPageTokens, page},
                 work.full(turn));
      }
    }
    __syncwarp();
  }
}

/// A warp's 16 queries. A lane holds queries lane / 4 and lane / 4 + 8, and columns 2 * (lane % 4) and the next of each
/// eight of their scores and outputs.
template <DType T, int D>
class Queries {
 public:
  __device__ __forceinline__ Queries(const Arguments& args, const Work<D>& work, int warp)
      : args_(args), work_(work), first_(16 * warp), scale_(score_scale(args.shape.head_dim)) {
    const int pitch = pitch_of(args.shape.head_dim);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = work.item.row + min(index(half), work.item.count - 1);
      const auto* query = reinterpret_cast<const u32*>(query_of(args, row, static_cast<int>(blockIdx.x)));
#pragma unroll
      for (int i = 0; i < D / 8; ++i) {
        queries_[i / 2][(i % 2 * 2) + half] = 8 * i < pitch ? __ldcg(query + (4 * i) + (lane_index() % 4)) : 0;
      }
    }
  }

  __device__ __forceinline__ void attend(u32 tile, int first_key) {
    float scores[kScores] = {};
    begin_wgmmas();
#pragma unroll
    for (int slice = 0; slice < D / 16; ++slice) {
      wgmma<T, Layout::kKeys>(scores, queries_[slice],
                              swizzled_operand(tile, (slice / 4 * Layout::kBoxBytes) + (slice % 4 * 32)));
    }
    commit_wgmmas();
    await_wgmmas<0>();
    pin(scores);
    mask(scores, first_key);
    raise_levels(scores);

    Fragment weights[Layout::kKeys / 16];
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) {
      const float first = fast_exp2((scores[2 * i] * scale_) - level_[i % 2]);
      const float second = fast_exp2((scores[(2 * i) + 1] * scale_) - level_[i % 2]);
      weight_[i % 2] += first + second;
      weights[i / 4][i % 4] = pack_halves(first, second, T);
    }
    pin(out_);
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < Layout::kPages * Layout::kBoxes; ++i) {
      const int page = i / Layout::kBoxes;
      const int box = i % Layout::kBoxes;
      const int offset = Layout::kValuesAt + (box * Layout::kBoxBytes) + (page * kPageTokens * kSwizzleBytes);
      wgmma<T, kBoxColumns, Operand::kTransposed>(out_ + (box * kBoxColumns / 2), weights[page],
                                                  swizzled_operand(tile, offset));
    }
    commit_wgmmas();
    await_wgmmas<0>();
    pin(out_);
  }

  __device__ __forceinline__ void write() const {
    const int dim = args_.shape.head_dim;
    const int column = lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = __fdividef(1, lanes_total<1, 4>(weight_[half]));
      if (index(half) >= work_.item.count) continue;
      Half* out =
          row_at(args_.out, work_.item.row + index(half), pitch_of(args_.shape.heads * dim)) + (blockIdx.x * dim);
#pragma unroll
      for (int i = 0; i < D / 8; ++i) {
        const float* sums = out_ + (4 * i) + (2 * half);
        if ((8 * i) + column >= dim) continue;
        *reinterpret_cast<u32*>(out + (8 * i) + column) = pack_halves(sums[0] * scale, sums[1] * scale, T);
      }
    }
  }

 private:
  using Layout = Tile<D>;
  static constexpr int kScores = Layout::kKeys / 2;

  __device__ int index(int half) const { return first_ + (lane_index() / 4) + (8 * half); }

  __device__ __forceinline__ void mask(float (&scores)[kScores], int first_key) const {
    const int age = work_.token.position - first_key;
    if (age + first_ >= Layout::kKeys - 1 && age + first_ + 15 < work_.window) return;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const int key = (i / 4 * 8) + (lane_index() % 4 * 2) + (i % 2);
      if (static_cast<u32>(age + index(i / 2 % 2) - key) >= static_cast<u32>(work_.window)) scores[i] = -INFINITY;
    }
  }

  /// After the first tile a level rarely has to rise, so the warp votes before it pays for that.
  __device__ __forceinline__ void raise_levels(const float (&scores)[kScores]) {
    float seen[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kScores; ++i) seen[i / 2 % 2] = fmaxf(seen[i / 2 % 2], scores[i]);
    seen[0] *= scale_, seen[1] *= scale_;
    if (__any_sync(kAllLanes, seen[0] - level_[0] > headroom_of(T) || seen[1] - level_[1] > headroom_of(T)) == 0)
      return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(level_[half], largest_of_lanes<1, 4>(seen[half]));
      const float shrink = fast_exp2(level_[half] - raised);
      level_[half] = raised;
      weight_[half] *= shrink;
#pragma unroll
      for (int i = 0; i < D / 4; ++i) out_[(i / 2 * 4) + (2 * half) + (i % 2)] *= shrink;
    }
  }

  const Arguments& args_;
  const Work<D>& work_;
  int first_;
  float scale_;
  Fragment queries_[D / 16];
  float out_[D / 2] = {};
  float level_[2] = {kNoScore, kNoScore};
  /// Of this lane's keys.
  float weight_[2] = {};
};

template <DType T, int D>
__global__ void __launch_bounds__(kThreads, 1) prefill(const __grid_constant__ Arguments args) {
  extern __shared__ std::uint8_t ring_memory[];
  __shared__ u64 barriers[2 * kStages];
  if (threadIdx.x < 2 * kStages) {
    init_barrier(shared_address(&barriers[threadIdx.x]), threadIdx.x < kStages ? 1 : kConsumerWarps);
  }
  // Later tokens see more keys; starting them first shortens the tail.
  const PrefillItem item = args.tables.prefill_items[gridDim.y - 1 - blockIdx.y];
  const TokenRow token = args.tables.rows[item.row];
  const int window = args.window > 0 ? args.window : INT_MAX;
  const Work<D> work{.item = item,
                     .token = token,
                     .window = window,
                     .first_key = uniform(max(0, token.position + 1 - window) / kPageTokens * kPageTokens),
                     .end_key = uniform(token.position + item.count),
                     .tiles = uniform(round_up<u32>(shared_address(ring_memory), kSwizzleGroupBytes)),
                     .barriers = uniform(shared_address(barriers))};
  const int warp = warp_index();
  __syncthreads();

  await_inputs();
  if (warp >= kConsumerWarps) {
    shrink_registers<24>();
    if (warp == kConsumerWarps) produce(args, work);
  } else {
    grow_registers<240>();
    Queries<T, D> queries(args, work, warp);
#pragma unroll 1
    for (int turn = 0; turn < work.turns(); ++turn) {
      await_phase(work.full(turn), work.parity(turn));
      queries.attend(work.tile(turn), work.key(turn));
      if (lane_index() == 0) arrive(work.empty(turn));
    }
    queries.write();
  }
}

}  // namespace

void launch_prefill_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream) {
  if (step.prefill_items == 0) return;
  const int pitch = pitch_of(args.shape.head_dim);
  const Arguments whole{
      args, step.decode_rows,
      map_boxes(args.cache, {pitch, 2 * kPageTokens, args.cache_pages * args.shape.kv_heads}, pitch, kPageTokens)};
  with_head_type(args, [&]<DType T, int D>() {
    launch<build_heads<T, D>>(
        {.blocks = dim3(step.rows - step.decode_rows, args.shape.teams()), .threads = kHeadThreads}, stream, whole);
    launch<prefill<T, D>>({.blocks = dim3(args.shape.heads, step.prefill_items),
                           .threads = kThreads,
                           .shared_bytes = (kStages * Tile<D>::kBytes) + kSwizzleGroupBytes},
                          stream, whole);
  });
}

}  // namespace halfweight::gpu
