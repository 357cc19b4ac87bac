// Sends each launch to the kernel set of the stream's GPU.
#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/elementwise/rms_norm.h"
#include "backend/gpu/kernels/experts/grouped_gemm.h"
#include "backend/gpu/kernels/gemm/flat_gemm.h"
#include "backend/gpu/kernels/norm/norm.h"
#include "backend/gpu/kernels/sampling/device_sampler.h"

namespace halfweight::gpu {
namespace {

/// Calls `body.template operator()<KernelSet>()` for the set that the stream's GPU uses.
template <KernelSet S = KernelSet::kHopper, typename Body>
void with_kernel_set(Stream stream, const Body& body) {
  if constexpr (is_built(S)) {
    if (stream.device().kernel_set == S) return body.template operator()<S>();
  }
  constexpr auto kNext = static_cast<KernelSet>(static_cast<int>(S) + 1);
  if constexpr (S != KernelSet::kPortable) with_kernel_set<kNext>(stream, body);
}

/// Hopper's norm and sampler are made of clusters, which Ampere lacks, so Ampere takes the portable ones.
constexpr KernelSet hopper_or_portable(KernelSet set) { return set == KernelSet::kHopper ? set : KernelSet::kPortable; }

}  // namespace

void launch_flat(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream) {
  with_kernel_set(stream, [&]<KernelSet S>() {
    if constexpr (S == KernelSet::kPortable) {
      launch_portable_flat(matrix, problem, stream);
    } else {
      with_codec(matrix, [&]<format::Codec C, DType>() { launch_flat<S, C>(matrix, problem, stream); });
    }
  });
}

void launch_grouped(const PackedMatrix& matrix, const GroupedProblem& problem, Stream stream) {
  with_kernel_set(stream, [&]<KernelSet S>() {
    if constexpr (S == KernelSet::kPortable) {
      launch_portable_grouped(matrix, problem, stream);
    } else {
      with_codec(matrix, [&]<format::Codec C, DType>() { launch_grouped<S, C>(matrix, problem, stream); });
    }
  });
}

void launch_norm_and_choose(const NormArguments& norm, const PackedMatrix& router, const RouteArguments& route,
                            Stream stream) {
  with_kernel_set(stream, [&]<KernelSet S>() {
    if constexpr (S == KernelSet::kHopper) launch_norm_and_choose<S>(norm, router, route, stream);
  });
}

void launch_attention(const AttentionArguments& args, const StepShape& step, Stream stream) {
  with_kernel_set(stream, [&]<KernelSet S>() {
    if (step.decode_items > 0) launch_decode_attention<S>(args, step, stream);
    if (step.prefill_blocks > 0) launch_prefill_attention<S>(args, step, stream);
  });
}

void launch_norm(const NormArguments& args, int tokens, Stream stream) {
  if constexpr (is_built(KernelSet::kHopper)) {
    const bool on_hopper = stream.device().kernel_set == KernelSet::kHopper;
    if (on_hopper && has_many_rows(stream.device(), tokens) && is_plain_rms_norm(args)) {
      return launch_rms_norm(args, tokens, {}, stream);
    }
  }
  if (has_many_rows(stream.device(), tokens)) return launch_norm<KernelSet::kPortable>(args, tokens, stream);
  with_kernel_set(stream, [&]<KernelSet S>() { launch_norm<hopper_or_portable(S)>(args, tokens, stream); });
}

void launch_sample(const SampleArguments& args, int count, Stream stream) {
  with_kernel_set(stream, [&]<KernelSet S>() { launch_sample<hopper_or_portable(S)>(args, count, stream); });
}

}  // namespace halfweight::gpu
