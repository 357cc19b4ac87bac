#include "backend/gpu/kernels/dispatch.h"

namespace halfweight::gpu {
namespace {

template <KernelSet T>
using ClusterKernels = Kernels<T == KernelSet::kHopper ? T : KernelSet::kPortable>;

}  // namespace

void launch_flat(const PackedMatrix& matrix, const FlatProblem& problem, cudaStream_t stream) {
  with_kernel_set([&]<KernelSet G>() {
    if constexpr (G == KernelSet::kPortable) {
      launch_portable_flat(matrix, problem, stream);
    } else {
      with_codec(matrix, [&]<format::Codec C, DType>() { launch_tensor_flat<G, C>(matrix, problem, stream); });
    }
  });
}

void launch_decode_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream) {
  if (step.decode_rows > 0) with_kernel_set([&]<KernelSet T>() { Kernels<T>::decode_attention(args, step, stream); });
}

void launch_prefill_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream) {
  if (step.prefill_items > 0)
    with_kernel_set([&]<KernelSet T>() { Kernels<T>::prefill_attention(args, step, stream); });
}

void launch_norm(const NormArguments& args, int tokens, cudaStream_t stream) {
  if (has_many_rows(tokens)) return Kernels<KernelSet::kPortable>::norm(args, tokens, stream);
  with_kernel_set([&]<KernelSet T>() { ClusterKernels<T>::norm(args, tokens, stream); });
}

void launch_sample(const SampleArguments& args, int count, cudaStream_t stream) {
  with_kernel_set([&]<KernelSet T>() { ClusterKernels<T>::sample(args, count, stream); });
}

}  // namespace halfweight::gpu
