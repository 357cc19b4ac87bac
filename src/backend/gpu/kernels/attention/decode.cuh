// Split-KV attention for one new token of each request, with FlashDecoding++'s asynchronous softmax.
//
// A block takes one team of heads and one split of the context. All splits of a head weigh their keys against one
// reference, so their numerators and denominators are simply added. The reference is the larger of the head's scores
// for its first visible key and its newest. Every split computes it alone, it needs no calibration, and it keeps the
// denominator at 1 or more, so nothing that matters underflows. If a sum overflows, the block that finds it out does
// the team's whole context again with a running maximum.
//
// A token's other splits send their results to its last split, which adds them in a fixed order and empties the boxes.
// That block waits only for blocks of a lower index, which runtime/launch.cuh takes to have started before it.
#pragma once

#include "backend/gpu/kernels/attention/merge.cuh"

namespace halfweight::gpu {

__device__ inline bool any_of_heads(bool value) { return any_of_named(kHeadBarrier, kHeadThreads, value); }

/// What a block does of a step's decode attention: one team, for one of the step's `items` decode items.
struct DecodeWork {
  int team;
  int item;
  int items;
};

/// A block's shared memory, besides its warps' rings.
template <int D>
struct DecodeMemory {
  HeadVectors<D> vectors;
  alignas(kBankBytes) uint4 first_key[PageRing<D>::kRowPieces];
};

template <DType T, int D, bool Unified, CacheType C = CacheType::kHalf>
class DecodeBlock {
 public:
  __device__ DecodeBlock(const AttentionArguments& args, const DecodeWork& work, const DecodeItem& item, u32 rings)
      : args_(args),
        item_(item),
        team_(args.shape, work.team),
        rings_(rings),
        first_box_((work.team * work.items) + work.item - item.split),
        is_plain_(args.score_cap == 0 && args.sinks == nullptr) {}

  __device__ const Team& team() const { return team_; }
  __device__ u32 ring() const { return rings_ + (warp_index() * PageRing<D, C>::kBytes); }

  /// `first_key` is the shared address of the first visible key, or 0 to use a running maximum. Each warp leaves its
  /// result in its ring, and a block barrier follows.
  __device__ __forceinline__ void attend(PageWalk<D, C>& walk, const HeadVectors<D>& vectors, u32 first_key) const {
    // A test for the cap in each page's scores would cost other models 0.2 us a layer, so there are two loops.
    if (__builtin_expect(is_plain_, 1)) {
      walk_pages<true>(walk, vectors, first_key);
    } else {
      walk_pages<false>(walk, vectors, first_key);
    }
    sync_heads();
  }

  /// Writes the heads from `from` on, for a block that has seen the whole context.
  __device__ __forceinline__ void write_alone(int from = 0) const {
#pragma unroll 1
    for (int head = from + first_head(); head < team_.heads; head += kHeadsAtOnce) {
      write_out(head, merge_warps<D, C>(rings_, head, quad()));
    }
  }

  __device__ __forceinline__ void send_split() const {
#pragma unroll 1
    for (int head = first_head(); head < team_.heads; head += kHeadsAtOnce) {
      const Part part = as_message<Unified>(merge_warps<D, C>(rings_, head, quad()));
      float4* box = box_of(item_.split)->quads[head];
      send(box + quad(), part.sum);
      if (quad() == 0) send(box + kQuads, {part.shift, part.weight, 0, 0});
    }
  }

  /// Waits until the last split has emptied what this thread sent, if anything.
  __device__ __forceinline__ void await_receipt() const {
    if (item_.split + 1 >= item_.splits) return;
#pragma unroll 1
    for (int head = first_head(); head < team_.heads; head += kHeadsAtOnce) {
      await_empty(&box_of(item_.split)->quads[head][quad()]);
      if (quad() == 0) await_empty(&box_of(item_.split)->quads[head][kQuads]);
    }
  }

  /// Merges the splits and writes heads until one overflows. Returns how many; others may already be reading them.
  __device__ __forceinline__ int gather_splits() const {
    int written = team_.heads;
#pragma unroll 1
    for (int from = 0; from < team_.heads; from += kHeadsAtOnce) {
      const int head = from + first_head();
      Part total;
      if (head < team_.heads) {
        total = receive<Unified>(as_message<Unified>(merge_warps<D, C>(rings_, head, quad())), box_of(0), item_.split,
                                 head, quad());
      }
      const bool overflowed = isinf(total.sum.x + total.sum.y + total.sum.z + total.sum.w + total.weight);
      if (any_of_heads(Unified && overflowed)) written = min(written, from);
      if (head < written) write_out(head, total);
    }
#pragma unroll 1
    for (int head = first_head(); head < team_.heads; head += kHeadsAtOnce) {
#pragma unroll 4
      for (int split = 0; split < item_.split; ++split) {
        empty(&box_of(split)->quads[head][quad()]);
        if (quad() == 0) empty(&box_of(split)->quads[head][kQuads]);
      }
    }
    return written;
  }

 private:
  static constexpr int kQuads = Partial<D>::kQuads;
  static constexpr int kHeadsAtOnce = kHeadThreads / kQuads;

  static __device__ int quad() { return static_cast<int>(threadIdx.x % kQuads); }
  static __device__ int first_head() { return static_cast<int>(threadIdx.x / kQuads); }

  template <bool Plain>
  __device__ __forceinline__ void walk_pages(PageWalk<D, C>& walk, const HeadVectors<D>& vectors, u32 first_key) const {
    RunningAttention<T, D, C, Plain> attention(args_, vectors);
    float reference[2] = {};
    if (Unified && first_key != 0) {
      attention.unify(first_key, shared_address(vectors.built[kKeyVector]));
      reference[0] = attention.shift[0], reference[1] = attention.shift[1];
    }
    walk.run(attention, vectors, team_.leads);
    if (!Plain && args_.sinks != nullptr && item_.split + 1 == item_.splits && warp_index() == 0) {
      attention.add_sinks(args_, team_);
    }
    store_partial(attention, reference, shared_at<Partial<D>>(ring()));
  }

  __device__ Partial<D>* box_of(int split) const {
    return reinterpret_cast<Partial<D>*>(args_.mailboxes) + first_box_ + split;
  }

  __device__ __forceinline__ void write_out(int head, const Part& total) const {
    const int dim = args_.shape.head_dim;
    auto* out = reinterpret_cast<u32*>(args_.output(item_.row, team_.first_head + head));
    const float scale = __fdividef(1, total.weight);
    if (4 * quad() < dim) send(out + (2 * quad()), pack_halves(total.sum.x * scale, total.sum.y * scale, T));
    if ((4 * quad()) + 2 < dim) send(out + (2 * quad()) + 1, pack_halves(total.sum.z * scale, total.sum.w * scale, T));
  }

  const AttentionArguments& args_;
  DecodeItem item_;
  Team team_;
  u32 rings_;
  int first_box_;
  bool is_plain_;
};

/// Does the whole context again with a running maximum. It is not inlined, to take no registers from the usual path.
template <DType T, int D>
__device__ __noinline__ void recompute(const AttentionArguments& args, DecodeWork work, int from,
                                       const HeadVectors<D>& vectors, u32 rings) {
  const DecodeItem item = args.tables.decode_items[work.item];
  const DecodeBlock<T, D, false> block(args, work, item, rings);
  if (threadIdx.x == 0) atomicAdd(args.fallbacks, block.team().heads);
  PageWalk<D, CacheType::kHalf> walk(args, item.token, block.team().kv_head, 0, 1, block.ring());
  block.attend(walk, vectors, 0);
  block.write_alone(from);
}

/// The block's first `kHeadThreads` run it. `await` waits for the qkv GEMM; if `Persistent`, only for most of it.
template <DType T, int D, bool Unified, bool Persistent, CacheType C = CacheType::kHalf, typename Await>
__device__ __forceinline__ void attend_item(const AttentionArguments& args, const DecodeWork& work,
                                            DecodeMemory<D>& memory, u32 rings, const Await& await) {
  static_assert(sizeof(Partial<D>) <= PageRing<D, C>::kBytes && (C == CacheType::kHalf || !Unified));
  auto& [vectors, first_key] = memory;
  const DecodeItem item = args.tables.decode_items[work.item];
  if (item.splits == 0) return;
  const TokenRow token = item.token;
  const DecodeBlock<T, D, Unified, C> block(args, work, item, rings);
  const Team& team = block.team();
  const bool last = item.split + 1 == item.splits;

  const int first_position = first_visible(args, token);
  const bool first_is_cached = first_position < token.position;
  const KvCache<CacheType::kHalf> halves(args);
  Half* newest = nullptr;
  if constexpr (C == CacheType::kHalf) {
    newest = halves.vector(halves.head_page(token, token.position, team.kv_head), kKeyVector, token.position);
  }
  if constexpr (Unified) {
    const auto piece = static_cast<int>(threadIdx.x);
    const Half* const oldest = halves.first_piece(halves.head_page(token, first_position, team.kv_head), piece);
    if (piece < PageRing<D>::kRowPieces) {
      halves.copy_piece<false>(shared_address(&first_key[piece]), oldest, first_position % kPageTokens,
                               halves.has_piece(piece));
    }
  }
  commit_copies();
  PageWalk<D, C> walk(args, token, team.kv_head, item.split, item.splits, block.ring());
  HeadBuilder<T, D, C, Persistent> builder(args, vectors, team, item.row, token.position,
                                           last && team.leads ? newest : nullptr);

  await();
  await_copies<PageRing<D, C>::kStages>();
  builder.build();
  const u32 reference_key = first_is_cached ? shared_address(first_key) : shared_address(vectors.built[kKeyVector]);
  block.attend(walk, vectors, Unified ? reference_key : 0);
  if (item.splits == 1) return block.write_alone();
  if (!last) return block.send_split();
  const int written = block.gather_splits();
  if constexpr (Unified) {
    if (written < team.heads) recompute<T, D>(args, work, written, vectors, rings);
  }
}

}  // namespace halfweight::gpu
