#include "backend/gpu/kernels.h"

namespace halfweight::gpu {
namespace {

template <Target T>
using ClusterKernels = Kernels<T == Target::kHopper ? T : Target::kPortable>;

}  // namespace

void launch_flat(const PackedMatrix& matrix, const FlatProblem& problem, cudaStream_t stream) {
  with_target([&]<Target G>() {
    if constexpr (G == Target::kPortable) {
      launch_portable_flat(matrix, problem, stream);
    } else {
      with_codec(matrix, [&]<format::Codec C, DType>() { launch_tensor_flat<G, C>(matrix, problem, stream); });
    }
  });
}

void launch_decode_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream) {
  if (step.decode_rows > 0) with_target([&]<Target T>() { Kernels<T>::decode_attention(args, step, stream); });
}

void launch_prefill_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream) {
  if (step.prefill_items > 0) with_target([&]<Target T>() { Kernels<T>::prefill_attention(args, step, stream); });
}

void launch_norm(const NormArguments& args, int tokens, cudaStream_t stream) {
  if (has_many_rows(tokens)) return Kernels<Target::kPortable>::norm(args, tokens, stream);
  with_target([&]<Target T>() { ClusterKernels<T>::norm(args, tokens, stream); });
}

void launch_sample(const SampleArguments& args, int count, cudaStream_t stream) {
  with_target([&]<Target T>() { ClusterKernels<T>::sample(args, count, stream); });
}

}  // namespace halfweight::gpu
