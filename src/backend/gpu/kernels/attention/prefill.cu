// Causal attention for segments of several tokens, in two kernels: one builds every token's heads and fills the
// cache; the other is FlashAttention over the cache's pages. The build compiles this for each kernel set with tensor
// cores.
//
// In the second, a block takes one head and up to 128 tokens.
// Warps. Two consumer warpgroups take 64 tokens each, and drift apart, so that one's softmax hides behind the other's
// GEMMs. A producer warpgroup follows the page table.
// Shared memory. A ring of tiles: keys, then values, each as swizzled boxes of 64 channels with a row for each key.
// Barriers. A stage's `full` counts the producers and their copies; its `empty` counts the consumer warps.
#include "backend/gpu/kernels/attention/build_heads.cuh"
#include "backend/gpu/kernels/attention/prefill_tiles.cuh"
#include "backend/gpu/kernels/attention/softmax.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kGroups = 2;
constexpr int kConsumerWarps = 4 * kGroups;
constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
static_assert(kPrefillItemTokens == 16 * kConsumerWarps);

/// A warp's 16 queries. A lane holds queries lane / 4 and lane / 4 + 8, and columns 2 * (lane % 4) and the next of each
/// eight of their scores and outputs.
template <DType T, int D>
class Queries {
 public:
  __device__ __forceinline__ Queries(const Arguments& args, const Work<D>& work, int warp)
      : args_(args), work_(work), first_(16 * warp), scale_(score_scale(args.scale_dim)) {
    const int pitch = pitch_of(args.shape.head_dim);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = work.item.row + min(index(half), work.item.count - 1);
      const auto* query = reinterpret_cast<const u32*>(query_of(args, row, static_cast<int>(blockIdx.x)));
#pragma unroll
      for (int i = 0; i < D / 8; ++i) {
        queries_[i / 2][(i % 2 * 2) + half] = 8 * i < pitch ? load_result(query + (4 * i) + (lane_index() % 4)) : 0;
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
    raise_shifts(scores);

    Fragment weights[Layout::kKeys / 16];
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) {
      const float first = fast_exp2((scores[2 * i] * scale_) - shift_[i % 2]);
      const float second = fast_exp2((scores[(2 * i) + 1] * scale_) - shift_[i % 2]);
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

  /// After the first tile a shift rarely has to rise, so the warp votes before it pays for that.
  __device__ __forceinline__ void raise_shifts(const float (&scores)[kScores]) {
    float seen[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kScores; ++i) seen[i / 2 % 2] = fmaxf(seen[i / 2 % 2], scores[i]);
    seen[0] *= scale_, seen[1] *= scale_;
    if (__any_sync(kAllLanes, seen[0] - shift_[0] > headroom_of(T) || seen[1] - shift_[1] > headroom_of(T)) == 0)
      return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(shift_[half], largest_of_lanes<1, 4>(seen[half]));
      const float shrink = fast_exp2(shift_[half] - raised);
      shift_[half] = raised;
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
  float shift_[2] = {kNoScore, kNoScore};
  /// The total weight of the keys that this lane has seen.
  float weight_[2] = {};
};

template <DType T, int D>
__global__ void __launch_bounds__(kThreads, 1) prefill(const __grid_constant__ Arguments args) {
  extern __shared__ std::uint8_t ring_memory[];
  __shared__ u64 barriers[2 * kStages];
  if (threadIdx.x < 2 * kStages) {
    init_barrier(shared_address(&barriers[threadIdx.x]), threadIdx.x < kStages ? kFullArrivals : kConsumerWarps);
  }
  // Later tokens see more keys; starting them first shortens the tail.
  const PrefillItem item = args.tables.prefill_items[gridDim.y - 1 - blockIdx.y];
  if (item.count == 0) return;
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
    produce(args, work, warp - kConsumerWarps);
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

template <>
void launch_prefill_attention<kKernelSet>(const AttentionArguments& args, const StepShape& step, Stream stream) {
  with_head_type(args, [&]<DType T, int D>() {
    launch_prefill_heads<T, D>(args, step, stream);
    launch<prefill<T, D>>({.blocks = dim3(args.shape.heads, step.prefill_items),
                           .threads = kThreads,
                           .shared_bytes = (kStages * Tile<D>::kBytes) + kSwizzleGroupBytes},
                          stream, Arguments(args));
  });
}

}  // namespace halfweight::gpu
