// Kernels that build tokens' heads for a later kernel: keys and values join the cache, and queries go to scratch.
#pragma once

#include "backend/gpu/kernels/attention/heads.cuh"

namespace halfweight::gpu {
namespace {

__device__ inline Half* query_of(const AttentionArguments& args, int row, int head) {
  return row_at(args.queries, (row * args.shape.heads) + head, pitch_of(args.shape.head_dim));
}

template <int D>
__device__ __forceinline__ void store_queries(const AttentionArguments& args, const HeadVectors<D>& vectors, int row,
                                              const Team& team) {
  const int pieces = pitch_of(args.shape.head_dim) / 8;
  for (auto i = static_cast<int>(threadIdx.x); i < team.heads * pieces; i += kHeadThreads) {
    reinterpret_cast<uint4*>(query_of(args, row, team.first_head))[i] =
        reinterpret_cast<const uint4*>(vectors.built[kFirstQueryVector + (i / pieces)])[i % pieces];
  }
}

/// A block takes a team and a decode item. The next kernel may not start early: it reads the cache before it waits.
template <DType T, int D>
__global__ void __launch_bounds__(kHeadThreads) build_decode_heads(const __grid_constant__ AttentionArguments args) {
  __shared__ HeadVectors<D> vectors;
  const DecodeItem item = args.tables.decode_items[blockIdx.y];
  if (item.split + 1 != item.splits) return;
  const Team team(args.shape, static_cast<int>(blockIdx.x));
  auto* const key = KvCache(args).key(item.token, item.token.position, team.kv_head);
  HeadBuilder<T, D, kQkvDepth<D>> builder(args, vectors, team, item.row, item.token.position,
                                          team.leads ? key : nullptr);
  await_inputs();
  builder.build();
  store_queries(args, vectors, item.row, team);
  __threadfence();
}

/// A block takes a token and a team.
template <DType T, int D>
__global__ void __launch_bounds__(kHeadThreads, D <= 128 ? 8 : 4)
    build_prefill_heads(const __grid_constant__ AttentionArguments args) {
  __shared__ HeadVectors<D> vectors;
  release_next_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const TokenRow token = args.tables.rows[row];
  if (!token.prefills()) return;
  const Team team(args.shape, static_cast<int>(blockIdx.y));
  auto* const key = KvCache(args).key(token, token.position, team.kv_head);
  HeadBuilder<T, D, 2> builder(args, vectors, team, row, token.position, team.leads ? key : nullptr);
  await_inputs();
  builder.build();
  store_queries(args, vectors, row, team);
  // The rest of a segment's last page may hold anything, and a weight of zero would not cancel a NaN.
  if (!team.leads || token.kind != RowKind::kLastOfPrefill) return;
  KvCache(args).clear_later_values(key, token.position, kHeadThreads);
}

template <DType T, int D>
void launch_decode_heads(const AttentionArguments& args, const StepShape& step, Stream stream) {
  launch<build_decode_heads<T, D>>({.blocks = dim3(args.shape.teams(), step.decode_items), .threads = kHeadThreads},
                                   stream, args);
}

template <DType T, int D>
void launch_prefill_heads(const AttentionArguments& args, const StepShape& step, Stream stream) {
  launch<build_prefill_heads<T, D>>({.blocks = dim3(step.rows, args.shape.teams()), .threads = kHeadThreads}, stream,
                                    args);
}

}  // namespace
}  // namespace halfweight::gpu
