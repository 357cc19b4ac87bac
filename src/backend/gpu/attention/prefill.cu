// Causal attention for segments of several tokens, in two kernels: one finishes every token's heads and fills the
// cache; the other reads the cache.
//
// In the second, a block takes one head and up to 64 tokens, 16 to a warp. The block stages pairs of pages through two
// buffers, with one barrier for each pair.
#include "backend/gpu/attention/softmax.cuh"

namespace halfweight::gpu {
namespace {

constexpr int kWarpTokens = kPrefillItemTokens / kAttentionWarps;
constexpr int kOctets = kWarpTokens / 8;
constexpr int kStagePages = 2;
constexpr int kStageTokens = kStagePages * kPageTokens;

struct Arguments : AttentionArguments {
  int first_row;
};

__device__ Half* query_of(const AttentionArguments& args, int row, int head) {
  return row_at(args.queries, (row * args.shape.heads) + head, pitch_of(args.shape.head_dim));
}

template <DType T, int D>
__global__ void __launch_bounds__(kAttentionThreads) build_heads(const __grid_constant__ Arguments args) {
  __shared__ HeadVectors<D> vectors;
  release_next_kernel();
  const int row = args.first_row + static_cast<int>(blockIdx.x);
  const Team team(args.shape, static_cast<int>(blockIdx.y));
  HeadBuilder<T, D> builder(args, vectors, team, row, args.tables.rows[row], team.leads);
  await_inputs();
  builder.finish();
  const int pieces = pitch_of(args.shape.head_dim) / 8;
  for (auto i = static_cast<int>(threadIdx.x); i < team.heads * pieces; i += kAttentionThreads) {
    reinterpret_cast<uint4*>(query_of(args, row, team.first_head))[i] =
        reinterpret_cast<const uint4*>(vectors.finished[HeadVectors<D>::kFirstQuery + (i / pieces)])[i % pieces];
  }
}

template <DType T, int D>
__device__ __forceinline__ void write_out(const AttentionArguments& args, RunningAttention<T, D, kOctets>& attention,
                                          int first_row, int tokens, int head) {
  const int dim = args.shape.head_dim;
  const int lane = lane_index();
  attention.total_weights();
#pragma unroll
  for (int o = 0; o < kOctets; ++o) {
    const int token = (o * 8) + (lane / 4);
    auto* out =
        reinterpret_cast<u32*>(row_at(args.out, first_row + token, pitch_of(args.shape.heads * dim)) + (head * dim));
    const float2 scales{__frcp_rn(attention.weight[o][0]), __frcp_rn(attention.weight[o][1])};
#pragma unroll
    for (int i = 0; i < D / 8; ++i) {
      const float* sums = attention.out[o][i / 2] + (i % 2 * 2);
      const u32 pair = transpose(pack_halves(sums[0] * scales.x, sums[1] * scales.y, T));
      if (token < tokens && (8 * i) + (lane % 4 * 2) < dim) out[(4 * i) + (lane % 4)] = pair;
    }
  }
}

template <DType T, int D>
__global__ void __launch_bounds__(kAttentionThreads) prefill(const __grid_constant__ AttentionArguments args) {
  using Page = StagedPage<D>;
  extern __shared__ uint4 stages[];
  // Later tokens see more keys; starting them first shortens the tail.
  const PrefillItem item = args.tables.prefill_items[gridDim.y - 1 - blockIdx.y];
  const TokenRow token = args.tables.rows[item.row];
  const auto head = static_cast<int>(blockIdx.x);
  const int pitch = pitch_of(args.shape.head_dim);
  const int lane = lane_index();
  const int window = args.window > 0 ? args.window : INT_MAX;
  const int end_key = token.position + item.count;
  const int first_key = max(0, token.position + 1 - window) / kStageTokens * kStageTokens;
  const auto stage_of = [&](int key) {
    return shared_address(stages) + (key / kPageTokens % (2 * kStagePages) * Page::kBytes);
  };
  const auto fetch = [&](int from) {
#pragma unroll
    for (int key = from; key < from + kStageTokens; key += kPageTokens) {
      const int page = args.tables.pages[token.pages + (min(key, end_key - 1) / kPageTokens)];
      Page::template fetch<kAttentionThreads>(stage_of(key), head_page(args, page, head / args.shape.group()), pitch,
                                              end_key - key, static_cast<int>(threadIdx.x));
    }
    commit_copies();
  };

  await_inputs();
  fetch(first_key);
  const int skipped = warp_index() * kWarpTokens;
  const int position = token.position + skipped;
  RunningAttention<T, D, kOctets> attention(args.shape.head_dim);
#pragma unroll
  for (int o = 0; o < kOctets; ++o) {
    const int row = item.row + min(skipped + (o * 8) + (lane / 4), item.count - 1);
    const auto* query = reinterpret_cast<const u32*>(query_of(args, row, head));
#pragma unroll
    for (int i = 0; i < D / 8; ++i) attention.queries[o][i] = 8 * i < pitch ? __ldcg(query + (4 * i) + (lane % 4)) : 0;
  }

#pragma unroll 1
  for (int key = first_key; key < end_key; key += kStageTokens) {
    await_copies<0>();
    __syncthreads();
    if (key + kStageTokens < end_key) fetch(key + kStageTokens);
    if (skipped >= item.count || key >= position + kWarpTokens) continue;
    attention.template attend<kStagePages>(stage_of(key), [&](int i, int query) {
      return static_cast<unsigned>(position + query - key - i) < static_cast<unsigned>(window);
    });
  }
  write_out(args, attention, item.row + skipped, item.count - skipped, head);
}

}  // namespace

void launch_prefill_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream) {
  if (step.prefill_items == 0) return;
  with_head_type(args, [&]<DType T, int D>() {
    launch<build_heads<T, D>>(
        {.blocks = dim3(step.rows - step.decode_rows, args.shape.teams()), .threads = kAttentionThreads}, stream,
        Arguments{args, step.decode_rows});
    launch<prefill<T, D>>({.blocks = dim3(args.shape.heads, step.prefill_items),
                           .threads = kAttentionThreads,
                           .shared_bytes = std::size_t{2} * kStagePages * StagedPage<D>::kBytes},
                          stream, args);
  });
}

}  // namespace halfweight::gpu
