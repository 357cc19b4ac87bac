// Split-KV attention for one new token of each request, with FlashDecoding++'s asynchronous softmax.
//
// A block takes one team of heads and one split of the context. All splits of a head weigh their keys against one
// reference, so their numerators and denominators are simply added. The reference is the larger of the head's scores
// for its first visible key and its newest. Every split computes it alone, it needs no calibration, and it keeps the
// denominator at 1 or more, so nothing that matters underflows. If a sum overflows, the block that finds it out does
// the team's whole context again with a running maximum.
//
// A token's other splits send their results to its last split, which adds them in a fixed order and empties the boxes.
// That block waits only for blocks of a lower index, which were started before it.
//
// The tokens of a draft are decoded like those of as many requests, once a kernel before has cached their keys and
// values for each other.
#include "backend/gpu/attention/merge.cuh"

namespace halfweight::gpu {
namespace {

// A 6144-row matrix on 132 SMs has up to seven partial sums.
template <int D>
constexpr int kDepth = D <= 128 ? 7 : 4;

struct Arguments : AttentionArguments {
  /// Off once `cache_heads` has done it: other blocks are reading those entries.
  bool writes_cache;
};

/// It never releases, since `decode` reads the cache before it awaits.
template <DType T, int D>
__global__ void __launch_bounds__(kHeadThreads) cache_heads(const __grid_constant__ AttentionArguments args) {
  __shared__ HeadVectors<D> vectors;
  const DecodeItem item = args.tables.decode_items[blockIdx.y];
  if (item.split + 1 != item.splits) return;
  Team team(args.shape, static_cast<int>(blockIdx.x) * args.shape.teams_per_group());
  team.heads = 0;
  Half* const key = cached_key(args, item.token, item.token.position, team.kv_head);
  HeadBuilder<T, D, kDepth<D>> builder(args, vectors, team, item.row, item.token.position, key);
  await_inputs();
  builder.finish();
  __threadfence();
}

template <DType T, int D, bool Unified>
class Block {
 public:
  __device__ Block(const AttentionArguments& args, const DecodeItem& item, u32 rings)
      : args_(args), item_(item), team_(args.shape, static_cast<int>(blockIdx.x)), rings_(rings) {}

  __device__ const Team& team() const { return team_; }
  __device__ u32 ring() const { return rings_ + (warp_index() * PageRing<D>::kBytes); }

  /// `first_key` is its shared address, or 0 for a running maximum.
  /// Leaves the warps' partials in their rings. Ends with a block barrier.
  __device__ __forceinline__ void attend(PageWalk<D>& walk, const HeadVectors<D>& vectors, u32 first_key) const {
    RunningAttention<T, D> attention(vectors, args_.shape.head_dim);
    float reference[2] = {};
    if (first_key != 0) {
      attention.unify(first_key, shared_address(vectors.finished[kKeyVector]));
      reference[0] = attention.level[0], reference[1] = attention.level[1];
    }
    walk.run(attention, vectors);
    store_partial(attention, reference, shared_at<Partial<D>>(ring()));
    __syncthreads();
  }

  /// For a block that has seen the whole context.
  __device__ __forceinline__ void write_alone() const {
#pragma unroll 1
    for (int head = first_head(); head < team_.heads; head += kHeadsAtOnce) {
      write_out(head, merge_warps<D>(rings_, head, quad()));
    }
  }

  __device__ __forceinline__ void send_split() const {
#pragma unroll 1
    for (int head = first_head(); head < team_.heads; head += kHeadsAtOnce) {
      const Part part = as_message<Unified>(merge_warps<D>(rings_, head, quad()));
      float4* box = box_of(item_.split)->quads[head];
      send(box + quad(), part.sum);
      if (quad() == 0) send(box + kQuads, {part.level, part.weight, 0, 0});
    }
  }

  /// Tells the whole block whether a sum overflowed.
  __device__ __forceinline__ bool gather_splits() const {
    bool overflowed = false;
#pragma unroll 1
    for (int head = first_head(); head < team_.heads; head += kHeadsAtOnce) {
      const Part own = as_message<Unified>(merge_warps<D>(rings_, head, quad()));
      const Part total = receive<Unified>(own, box_of(0), item_.split, head, quad());
      write_out(head, total);
      overflowed |= isinf(total.sum.x + total.sum.y + total.sum.z + total.sum.w + total.weight);
    }
    overflowed = __syncthreads_or(overflowed) != 0;
#pragma unroll 1
    for (int head = first_head(); head < team_.heads; head += kHeadsAtOnce) {
#pragma unroll 4
      for (int split = 0; split < item_.split; ++split) {
        empty(&box_of(split)->quads[head][quad()]);
        if (quad() == 0) empty(&box_of(split)->quads[head][kQuads]);
      }
    }
    return overflowed;
  }

 private:
  static constexpr int kQuads = Partial<D>::kQuads;
  static constexpr int kHeadsAtOnce = kHeadThreads / kQuads;

  static __device__ int quad() { return static_cast<int>(threadIdx.x % kQuads); }
  static __device__ int first_head() { return static_cast<int>(threadIdx.x / kQuads); }

  __device__ Partial<D>* box_of(int split) const {
    return reinterpret_cast<Partial<D>*>(args_.partials) + ((blockIdx.x * gridDim.y) + blockIdx.y - item_.split) +
           split;
  }

  __device__ __forceinline__ void write_out(int head, const Part& total) const {
    const int dim = args_.shape.head_dim;
    auto* out = reinterpret_cast<u32*>(row_at(args_.out, item_.row, pitch_of(args_.shape.heads * dim)) +
                                       ((team_.first_head + head) * dim));
    const float scale = __fdividef(1, total.weight);
    if (4 * quad() < dim) out[2 * quad()] = pack_halves(total.sum.x * scale, total.sum.y * scale, T);
    if ((4 * quad()) + 2 < dim) out[(2 * quad()) + 1] = pack_halves(total.sum.z * scale, total.sum.w * scale, T);
  }

  const AttentionArguments& args_;
  DecodeItem item_;
  Team team_;
  u32 rings_;
};

/// The synchronized softmax over the whole context. Not inlined, so that it takes no registers from the usual path.
template <DType T, int D>
__device__ __noinline__ void recompute(const AttentionArguments& args, const HeadVectors<D>& vectors, u32 rings) {
  const DecodeItem item = args.tables.decode_items[blockIdx.y];
  const Block<T, D, false> block(args, item, rings);
  if (threadIdx.x == 0) atomicAdd(args.fallbacks, block.team().heads);
  PageWalk<D> walk(args, item.token, block.team().kv_head, 0, 1, block.ring());
  block.attend(walk, vectors, 0);
  block.write_alone();
}

// The registers are those that the flat GEMM leaves free on an SM.
template <DType T, int D, bool Unified>
__global__ void __maxnreg__(D <= 128 ? 152 : 232) decode(const __grid_constant__ Arguments args) {
  static_assert(sizeof(Partial<D>) <= PageRing<D>::kBytes);
  extern __shared__ uint4 rings[];
  __shared__ HeadVectors<D> vectors;
  __shared__ uint4 first_key[PageRing<D>::kRowPieces];
  release_next_kernel();
  const DecodeItem item = args.tables.decode_items[blockIdx.y];
  if (item.splits == 0) return;
  const TokenRow token = item.token;
  const Block<T, D, Unified> block(args, item, shared_address(rings));
  const Team& team = block.team();
  const bool last = item.split + 1 == item.splits;

  const int first_position = first_visible(args, token);
  const bool first_is_cached = first_position < token.position;
  const Half* const oldest = cached_key(args, token, first_position, team.kv_head);
  Half* const newest = cached_key(args, token, token.position, team.kv_head);
  if (Unified && threadIdx.x < PageRing<D>::kRowPieces) {
    const bool present = threadIdx.x * 8 < pitch_of(args.shape.head_dim);
    copy_16(shared_address(&first_key[threadIdx.x]), oldest + (present ? threadIdx.x * 8 : 0), present);
  }
  commit_copies();
  PageWalk<D> walk(args, token, team.kv_head, item.split, item.splits, block.ring());
  HeadBuilder<T, D, kDepth<D>> builder(args, vectors, team, item.row, token.position,
                                       last && team.leads && args.writes_cache ? newest : nullptr);

  await_inputs();
  await_copies<PageRing<D>::kStages>();
  builder.finish();
  const u32 reference_key = first_is_cached ? shared_address(first_key) : shared_address(vectors.finished[kKeyVector]);
  block.attend(walk, vectors, Unified ? reference_key : 0);
  if (item.splits == 1) return block.write_alone();
  if (!last) return block.send_split();
  if (block.gather_splits() && Unified) recompute<T, D>(args, vectors, shared_address(rings));
}

}  // namespace

void launch_decode_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream) {
  if (step.decode_rows == 0) return;
  with_head_type(args, [&]<DType T, int D>() {
    static_assert(sizeof(Partial<D>) == HeadShape{.head_dim = D}.partial_floats() * sizeof(float));
    const Grid grid{.blocks = dim3(args.shape.teams(), step.decode_items),
                    .threads = kHeadThreads,
                    .shared_bytes = std::size_t{kHeadWarps} * PageRing<D>::kBytes};
    if (step.verifies) {
      launch<cache_heads<T, D>>({.blocks = dim3(args.shape.kv_heads, step.decode_items), .threads = kHeadThreads},
                                stream, args);
    }
    const Arguments whole{args, !step.verifies};
    if (args.unified_softmax) return launch<decode<T, D, true>>(grid, stream, whole);
    launch<decode<T, D, false>>(grid, stream, whole);
  });
}

}  // namespace halfweight::gpu
