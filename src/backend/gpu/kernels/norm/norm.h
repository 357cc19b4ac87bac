// Activations are [token][pitch], and vectors are padded with zeros to the pitch.
#pragma once

#include "backend/gpu/kernels/common/step_tables.h"
#include "backend/gpu/kernels/gemm/partial_sums.h"
#include "backend/gpu/runtime/context.h"

namespace halfweight::gpu {

inline constexpr int kMaxHiddenSize = 16384;

/// A norm brings the residual up to date, and then normalizes it.
struct NormArguments {
  float* residual = nullptr;
  int hidden_size = 0;
  DType dtype = DType::kBFloat16;

  /// If `rows` is set, the residual starts anew, as each row's token embedding plus its position embedding, if any.
  const TokenRow* rows = nullptr;
  const Half* embeddings = nullptr;
  const Half* positions = nullptr;
  const Token* last_drawn = nullptr;
  /// If it has data, it is added to the residual.
  PartialSums addend;
  /// If set, the addend first goes through an RMSNorm with these weights. Then `bias` must be null.
  const float* addend_weight = nullptr;
  float addend_epsilon = 0;
  /// The factor of the token embedding.
  float embedding_scale = 1;

  /// See `Norm`.
  const float* weight = nullptr;
  const float* bias = nullptr;
  float epsilon = 0;
  bool replaces_residual = false;
  /// Where the normalized values go, or null.
  Half* out = nullptr;
  /// If set, row i of out belongs to this sample's token, and the residual is left as it was.
  const SampleRequest* samples = nullptr;
};

void launch_norm(const NormArguments& args, int tokens, Stream stream);
template <KernelSet>
void launch_norm(const NormArguments& args, int tokens, Stream stream);

/// Whether a norm has more tokens than the GPU has SMs, so that no token needs more than one block.
inline bool has_many_rows(const DeviceInfo& device, int tokens) { return tokens > device.multiprocessors; }

}  // namespace halfweight::gpu
