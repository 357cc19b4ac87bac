// The single-threaded kernels, and their choice at run time.
//
// Their logic is written once, in the other headers of this folder, as templates over a small layer that
// each instruction set's source file supplies. That file includes this header first and turns its instructions on
// afterwards, with a pragma in place of a compiler flag, and its layer has internal linkage. So no inline function that
// other files share is ever compiled with instructions that the machine may lack. For the same reason those
// headers include nothing from outside this folder: what they need is included here.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <span>
#include <string_view>

#include "backend/backend.h"
#include "backend/cache_groups.h"
#include "backend/cpu/groups.h"
#include "backend/cpu/layout.h"
#include "backend/cpu/planes.h"
#include "backend/cpu/slots.h"
#include "base/half.h"
#include "base/portable.h"
#include "format/fp8_cache.h"
#include "format/int8.h"
#include "model/plan.h"

namespace halfweight::cpu {

/// GEMMs run over this many columns at a time: decoded to fp32, they fill half of the smallest level 1 cache.
inline constexpr std::int64_t kDepth = 128;
/// The most tokens in a `LinearTask`: with this many, a block of inputs and its sums stay in the level 2 cache.
inline constexpr std::int64_t kTaskTokens = 192;
/// The most queries in an `AttentionTask`.
inline constexpr std::int64_t kTaskQueries = 48;
inline constexpr std::int64_t kMaxHeadDim = 256;

/// An e4m3 byte becomes a float16 if it is sign-extended, shifted left by 7 and ANDed with `kFp8InHalf`. The biases of
/// their exponents differ, so that float16 is its value times `kWidenedFp8`.
inline constexpr auto kFp8InHalf = static_cast<std::int16_t>(0xBFFF);
inline constexpr float kWidenedFp8 = 0x1p-8F;

/// The value of each e2m1 code.
inline constexpr auto kFp4Values = [] {
  std::array<float, 16> values{};
  for (std::uint32_t code = 0; code < values.size(); ++code) values[code] = format::e2m1().decode(code);
  return values;
}();

inline constexpr int kDigits = 3;

/// `kChunkColumns` of one token's inputs, as the GEMM for 4-bit levels takes them. An input is `unit` times an integer
/// of up to 22 bits and a sign, which is written in base 256 with signed digits, the lowest first.
///
/// A span is up to `kDepth` consecutive columns that share a unit. Only its first chunk has `unit` and `sums` set.
struct DigitChunk {
  std::int8_t digits[kDigits][kChunkColumns];
  /// A power of two, chosen for the span's largest input.
  float unit;
  /// The sum of each digit over the span, which the zero points multiply.
  float sums[kDigits];
};

/// y = x W^T + bias, for some tokens and some panels of W.
struct LinearTask {
  MatrixView matrix;
  std::int64_t first_panel = 0;
  std::int64_t end_panel = 0;
  std::int64_t tokens = 0;
  /// Column c of token t is at x[c / kDepth * x_block_stride + t * kDepth + c % kDepth].
  const float* x = nullptr;
  std::int64_t x_block_stride = 0;
  /// In place of x for 4-bit levels: all the chunks of each token in turn.
  const DigitChunk* digits = nullptr;
  /// A value for each row of W, or null.
  const float* bias = nullptr;
  /// A row for each token, with a value for each row of W.
  float* y = nullptr;
  /// Whether the result is added to y, or replaces it.
  bool add = false;
};

/// One KV head's share of a page: keys as [channel][token], then values as [channel / kPanelRows][token][kPanelRows].
/// So both are laid out as panels (layout.h), whose rows are tokens for the keys and channels for the values.
/// An FP8 cache ends with a `format::CacheScale` for each token's key, and then one for each token's value.
struct PageShape {
  std::int64_t head_dim = 0;
  CacheType type = CacheType::kHalf;

  /// These count elements, of 16 bits or of 8.
  [[nodiscard]] std::int64_t values_start() const { return head_dim * kPageTokens; }
  [[nodiscard]] static std::int64_t key_at(std::int64_t token, std::int64_t channel) {
    return (channel * kPageTokens) + token;
  }
  [[nodiscard]] std::int64_t value_at(std::int64_t token, std::int64_t channel) const {
    return values_start() + (((channel / kPanelRows * kPageTokens) + token) * kPanelRows) + (channel % kPanelRows);
  }
  [[nodiscard]] std::int64_t key_scales() const {
    return values_start() + (round_up(head_dim, kPanelRows) * kPageTokens);
  }
  [[nodiscard]] std::int64_t value_scales() const { return key_scales() + kPageTokens; }
  [[nodiscard]] std::int64_t size() const {
    return type == CacheType::kFp8 ? value_scales() + kPageTokens : key_scales();
  }

  [[nodiscard]] std::int64_t bytes() const {
    return type == CacheType::kFp8 ? size() : size() * std::int64_t{sizeof(Half)};
  }
};

/// Causal attention for `rows` of one segment's queries that share a KV head, from query `first_row` on. `group` query
/// heads share each KV head, and query i is head i % group of token i / group.
struct AttentionTask {
  DType dtype = DType::kBFloat16;
  PageShape shape;
  std::int64_t group = 0;
  /// `Attention` in model/plan.h describes these four. `sinks` is null, or has a score for each of the group's heads.
  float scale_dim = 0;
  std::int64_t window = 0;
  float score_cap = 0;
  const float* sinks = nullptr;
  /// The position of the segment's first token.
  std::int64_t position = 0;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  /// The KV head's part of page 0 of the cache. Its parts of the other pages follow.
  const void* cache = nullptr;
  const int* pages = nullptr;
  /// For each token, the group's query heads, one after the other.
  const float* queries = nullptr;
  std::int64_t query_stride = 0;
  float* out = nullptr;
  std::int64_t out_stride = 0;
};

struct Kernels {
  void (*multiply)(const LinearTask& task);
  /// Writes the digits that `matrix` needs of up to `kDepth` inputs, which start at a multiple of `kDepth` and are
  /// padded with zeros to whole chunks.
  void (*split)(const MatrixView& matrix, const float* x, std::int64_t columns, DigitChunk* chunks);
  void (*attend)(const AttentionTask& task);
  /// Writes `count` values of an activation. A gated one reads `count` gates, and then as many up values.
  void (*activate)(Activation activation, const float* in, std::int64_t count, float* out);
  /// Replaces each value with cap * tanh(value / cap), or with NaN if it is not finite.
  void (*soft_cap)(float* values, std::int64_t count, float cap);
  float (*sum_of_squares)(const float* values, std::int64_t count);
  /// Rounds to 16 bits, into every `stride`th place of `out`. An overflow becomes NaN, since softmax would hide -inf.
  void (*narrow)(const float* values, std::int64_t count, DType dtype, Half* out, std::int64_t stride);
};

/// The instruction sets that have kernels, the fastest first.
inline constexpr std::array<std::string_view, 3> kInstructionSets = {"avx512", "avx2", "portable"};

/// Returns null if this machine lacks the instruction set.
const Kernels* find_kernels(std::string_view instruction_set);

/// The instruction set that HALFWEIGHT_CPU_ISA names, or else the fastest that the machine has.
std::string_view chosen_instruction_set();

extern const Kernels kPortableKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
#endif

}  // namespace halfweight::cpu
