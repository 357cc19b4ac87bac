// The launches that differ between targets. kernels/dispatch.cpp chooses among them, and their contracts are with its
// functions.
#pragma once

#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/gemm/flat_gemm.h"
#include "backend/gpu/kernels/norm/norm.h"
#include "backend/gpu/kernels/sampling/device_sampler.h"
#include "backend/gpu/runtime/context.h"

namespace halfweight::gpu {

/// Whether a norm has a token for every SM.
inline bool has_many_rows(int tokens) { return tokens > device_info().multiprocessors; }

/// Each member is defined beside its kernel.
template <KernelSet>
struct Kernels {
  static void decode_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream);
  static void prefill_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream);
  // Hopper's are made of clusters. Ampere takes the portable ones.
  static void norm(const NormArguments& args, int tokens, cudaStream_t stream);
  static void sample(const SampleArguments& args, int count, cudaStream_t stream);
};

/// For the targets with tensor cores.
template <KernelSet, format::Codec>
void launch_tensor_flat(const PackedMatrix& matrix, const FlatProblem& problem, cudaStream_t stream);
void launch_portable_flat(const PackedMatrix& matrix, const FlatProblem& problem, cudaStream_t stream);

}  // namespace halfweight::gpu
