// The choices that depend on the GPU: which kernel takes a GEMM, and how finely attention is split.
#pragma once

#include <cstdint>
#include <map>

#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/gemm/packed_matrix.h"
#include "halfweight/techniques.h"

namespace halfweight::gpu {

enum class Path : std::uint8_t {
  /// The flat kernel's pipeline, multiplying on CUDA cores. It takes up to `kMaxGemvTokens`.
  kGemv,
  /// The flat GEMM, for few tokens beside a large matrix: it decodes tiles straight into tensor cores.
  kFlat,
  /// The matrix is expanded into scratch memory, and multiplied by `Blas`, or as an `fp8::PlainProblem` if that can
  /// fuse an epilogue.
  kExpand,
};

inline constexpr int kMaxGemvTokens = 4;

/// The largest counts of tokens that take the first and the second path.
struct Crossovers {
  int gemv_tokens = 0;
  int flat_tokens = 0;

  [[nodiscard]] Path path(int tokens) const {
    if (tokens <= gemv_tokens) return Path::kGemv;
    return tokens <= flat_tokens ? Path::kFlat : Path::kExpand;
  }
};

/// Expansion would round the weights of the int8 codecs a second time. A grouped codec expands to the very weights that
/// other libraries compute with.
constexpr bool is_always_flat(format::Codec codec) { return codec.values == format::ValueCode::kInt8; }

/// The choices that `tune` has measured. A shape that is missing here gets the built-in choice.
struct Tuning {
  std::map<MatrixShape, Crossovers> matrices;
  /// For each shape of heads, how many splits of a step's contexts keep the whole GPU busy in decode attention.
  std::map<HeadShape, int> attention;
  Techniques techniques;

  /// `has_epilogue` is as in `GemmUse`. Only the built-in choice depends on it.
  [[nodiscard]] Crossovers crossovers(const DeviceInfo& device, const MatrixShape& matrix, bool has_epilogue) const;
  [[nodiscard]] int attention_splits(const DeviceInfo& device, const HeadShape& shape) const;
};

}  // namespace halfweight::gpu
