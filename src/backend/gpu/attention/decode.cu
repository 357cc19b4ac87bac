// Split-KV attention for one new token of each request.
//
// A block takes one team of heads and one split of the context. Its warps take turns at the split's pages, each with a
// ring of its own. The cached tokens do not depend on this step, so the rings fill before `await_inputs`; the new
// token's key and value are patched in from shared memory.
//
// The warps' results merge in shared memory. A token's other splits send theirs to its last split, which adds them in a
// fixed order and empties the boxes. That block waits only for blocks of a lower index, which were started before it.
#include "backend/gpu/attention/softmax.cuh"
#include "backend/gpu/ptx/mailbox.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kStages = 2;

/// Attention over some of the keys. The sums are weighted relative to the largest score.
template <int D>
struct Partial {
  float4 sums[kTeamHeads][D / 4];
  /// The largest score, and the total weight.
  float2 scales[kTeamHeads];
};

/// Four channels of one head.
struct Merged {
  float4 sum{};
  float largest = kNoScore;
  float weight = 0;
};

template <int Count>
__device__ __forceinline__ Merged merge(const Merged (&parts)[Count]) {
  Merged total;
#pragma unroll
  for (const Merged& part : parts) total.largest = fmaxf(total.largest, part.largest);
#pragma unroll
  for (const Merged& part : parts) {
    const float share = exp2f(part.largest - total.largest);
    total.sum += {part.sum.x * share, part.sum.y * share, part.sum.z * share, part.sum.w * share};
    total.weight += part.weight * share;
  }
  return total;
}

/// Waits for `count` boxes that lie `stride` apart, and merges them into `total`.
template <int D>
__device__ __forceinline__ Merged receive(Merged total, const Partial<D>* boxes, int stride, int count, int head,
                                          int quad) {
  constexpr int kDepth = 15;  // With eight KV heads, 132 SMs take 16 splits.
#pragma unroll 1
  for (; count > 0; count -= kDepth, boxes += kDepth * stride) {
    Merged parts[kDepth + 1];
    for (bool arrived = false; !arrived;) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (i >= count) continue;
        const float2 scales = peek(&boxes[i * stride].scales[head]);
        parts[i] = {peek(&boxes[i * stride].sums[head][quad]), scales.x, scales.y};
      }
      arrived = true;
#pragma unroll
      for (int i = kDepth - 1; i >= 0; --i) {
        Merged& part = parts[i];
        if (i < count) arrived &= open(part.sum.x, part.sum.y, part.sum.z, part.sum.w, part.largest, part.weight);
      }
    }
    parts[kDepth] = total;
    total = merge(parts);
  }
  return total;
}

template <DType T>
__device__ void write_out(const AttentionArguments& args, int row, int head, int quad, const Merged& merged) {
  const int dim = args.shape.head_dim;
  auto* out = reinterpret_cast<u32*>(row_at(args.out, row, pitch_of(args.shape.heads * dim)) + (head * dim));
  const float scale = __frcp_rn(merged.weight);
  if (4 * quad < dim) out[2 * quad] = pack_halves(merged.sum.x * scale, merged.sum.y * scale, T);
  if ((4 * quad) + 2 < dim) out[(2 * quad) + 1] = pack_halves(merged.sum.z * scale, merged.sum.w * scale, T);
}

template <DType T, int D>
__device__ __forceinline__ void store_partial(RunningAttention<T, D, 1>& attention, Partial<D>& partial) {
  attention.total_weights();
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < D / 4; ++i) {
    auto* sums = reinterpret_cast<float*>(partial.sums[(lane % 4 * 2) + (i % 2)]);
    sums[(i / 2 * 8) + (lane / 4)] = attention.out[0][i / 4][i % 4];
  }
  if (lane >= 4) return;
  partial.scales[2 * lane] = {attention.largest[0][0], attention.weight[0][0]};
  partial.scales[(2 * lane) + 1] = {attention.largest[0][1], attention.weight[0][1]};
}

/// Merges the warps' partials, which lie `stride` bytes apart, and then the splits.
template <DType T, int D>
__device__ __forceinline__ void merge_all(const AttentionArguments& args, const DecodeItem& item, const Team& team,
                                          u32 warp_partials, int stride) {
  constexpr int kQuads = D / 4;
  constexpr int kHeadsAtOnce = kAttentionThreads / kQuads;
  const auto teams = static_cast<int>(gridDim.x);
  auto* boxes = reinterpret_cast<Partial<D>*>(args.partials) + ((blockIdx.y - item.split) * teams) + blockIdx.x;
  const auto quad = static_cast<int>(threadIdx.x % kQuads);
  const auto first_head = static_cast<int>(threadIdx.x / kQuads);
  const bool last = item.split + 1 == item.splits;
#pragma unroll 1
  for (int head = first_head; head < team.heads; head += kHeadsAtOnce) {
    Merged parts[kAttentionWarps];
#pragma unroll
    for (int warp = 0; warp < kAttentionWarps; ++warp) {
      const auto& partial = shared_at<Partial<D>>(warp_partials + (warp * stride));
      parts[warp] = {partial.sums[head][quad], partial.scales[head].x, partial.scales[head].y};
    }
    const Merged merged = merge(parts);
    if (last) {
      write_out<T>(args, item.row, team.first_head + head, quad, receive(merged, boxes, teams, item.split, head, quad));
    } else {
      send(&boxes[item.split * teams].sums[head][quad], merged.sum);
      if (quad == 0) send(&boxes[item.split * teams].scales[head], {merged.largest, merged.weight});
    }
  }
  if (!last) return;
  __syncthreads();
  for (int split = 0; split < item.split; ++split) {
    for (int head = first_head; head < team.heads; head += kHeadsAtOnce) {
      boxes[split * teams].sums[head][quad] = {};
      if (quad == 0) boxes[split * teams].scales[head] = {};
    }
  }
}

template <DType T, int D>
__global__ void __maxnreg__(D <= 128 ? 152 : 232) decode(const __grid_constant__ AttentionArguments args) {
  using Page = StagedPage<D>;
  constexpr int kRingBytes = kStages * Page::kBytes;
  static_assert(sizeof(Partial<D>) <= kRingBytes && sizeof(Partial<D>) == kTeamHeads * (D + 2) * sizeof(float));
  extern __shared__ uint4 rings[];
  __shared__ HeadVectors<D> vectors;
  release_next_kernel();
  const DecodeItem item = args.tables.decode_items[blockIdx.y];
  if (item.splits == 0) return;
  const TokenRow token = args.tables.rows[item.row];
  const Team team(args.shape, static_cast<int>(blockIdx.x));
  const int lane = lane_index();

  const int first_key = args.window > 0 ? max(0, token.position + 1 - args.window) : 0;
  const int newest_page = token.position / kPageTokens;
  const int page_count = newest_page + 1 - (first_key / kPageTokens);
  const int first = (first_key / kPageTokens) + (item.split * page_count / item.splits) + warp_index();
  const int end = (first_key / kPageTokens) + ((item.split + 1) * page_count / item.splits);
  const u32 ring = shared_address(rings) + (warp_index() * kRingBytes);

  // Each lane looks up one of the warp's next 32 pages.
  int page_ids = 0;
  const auto fetch = [&](int turn) {
    const int page = first + (turn * kAttentionWarps);
    if (turn % kWarpSize == 0 && page + (lane * kAttentionWarps) < end) {
      page_ids = args.tables.pages[token.pages + page + (lane * kAttentionWarps)];
    }
    if (page < end) {
      Page::template fetch<kWarpSize>(ring + (turn % kStages * Page::kBytes),
                                      head_page(args, __shfl_sync(kAllLanes, page_ids, turn), team.kv_head),
                                      pitch_of(args.shape.head_dim), token.position - (page * kPageTokens), lane);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int turn = 0; turn < kStages; ++turn) fetch(turn);
  HeadBuilder<T, D> builder(args, vectors, team, item.row, token, item.split + 1 == item.splits);

  await_inputs();
  builder.finish();
  RunningAttention<T, D, 1> attention(args.shape.head_dim);
  const auto* query = reinterpret_cast<const u32*>(vectors.finished[HeadVectors<D>::kFirstQuery + (lane / 4)]);
#pragma unroll
  for (int i = 0; i < D / 8; ++i) attention.queries[0][i] = query[(4 * i) + (lane % 4)];

#pragma unroll 1
  for (int turn = 0, page = first; page < end; ++turn, page += kAttentionWarps) {
    const u32 stage = ring + (turn % kStages * Page::kBytes);
    await_copies<kStages - 1>();
    __syncwarp();
    if (page == newest_page) {
      for (int i = lane; i < 2 * Page::kRowPieces; i += kWarpSize) {
        const int row = (i / Page::kRowPieces * kPageTokens) + (token.position % kPageTokens);
        shared_at<uint4>(stage + (row * Page::kRowBytes) + (i % Page::kRowPieces * 16)) =
            reinterpret_cast<const uint4*>(vectors.finished[i / Page::kRowPieces])[i % Page::kRowPieces];
      }
      __syncwarp();
    }
    attention.template attend<1>(stage, [&](int key, int /*query*/) {
      return (page * kPageTokens) + key >= first_key && (page * kPageTokens) + key <= token.position;
    });
    __syncwarp();
    fetch(turn + kStages);
  }

  store_partial(attention, shared_at<Partial<D>>(ring));
  __syncthreads();
  merge_all<T, D>(args, item, team, shared_address(rings), kRingBytes);
}

}  // namespace

void launch_decode_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream) {
  if (step.decode_rows == 0) return;
  with_head_type(args, [&]<DType T, int D>() {
    launch<decode<T, D>>({.blocks = dim3(args.shape.teams(), step.decode_items),
                          .threads = kAttentionThreads,
                          .shared_bytes = std::size_t{kAttentionWarps} * kStages * StagedPage<D>::kBytes},
                         stream, args);
  });
}

}  // namespace halfweight::gpu
