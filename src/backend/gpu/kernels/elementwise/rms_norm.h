// Hopper's kernel for the commonest norm after a GEMM of many tokens.
#pragma once

#include "backend/gpu/kernels/fp8_gemm/fp8_gemm.h"

namespace halfweight::gpu {

/// Whether the norm only adds bfloat16 sums to the residual and applies an RMSNorm, over whole tiles of channels.
inline bool is_plain_rms_norm(const NormArguments& args) {
  const StreamK& sums = args.addend.schedule;
  return sums.sum_type == DType::kBFloat16 && sums.band_rows % format::kTileColumns == 0 &&
         args.addend.bias == nullptr && args.addend_weight == nullptr && args.rows == nullptr &&
         args.weight != nullptr && args.bias == nullptr && !args.replaces_residual && args.out != nullptr &&
         args.samples == nullptr && args.hidden_size % format::kTileColumns == 0;
}

/// `is_plain_rms_norm` must hold. If `rounded` has levels, the output goes there, and not to `args.out`.
void launch_rms_norm(const NormArguments& args, int tokens, const fp8::Input& rounded, Stream stream);

}  // namespace halfweight::gpu
