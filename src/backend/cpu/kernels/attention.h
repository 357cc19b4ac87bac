// Attention with an online softmax (Milakov and Gimelshein, arXiv 1805.02867), over blocks of `kDepth` keys that start
// at multiples of `kDepth`, so that a query's result does not depend on the task that it is part of.
//
// A page may hold anything past its last token, NaN included. Such keys have their scores overwritten, and such values
// are never read.
#pragma once

#include "backend/cpu/kernels/elementwise.h"
#include "backend/cpu/kernels/tile.h"

namespace halfweight::cpu {

static_assert(kPanelRows == 2 * kPageTokens && kDepth % kPanelRows == 0 && kWindowAlignment % kDepth == 0);
inline constexpr std::int64_t kBlockPages = kDepth / kPageTokens;

/// The code (tile.h) of an FP8 cache. It leaves out the scales, which the kernel applies to scores and weights.
template <typename Isa>
struct Fp8CacheCode {
  using Value = std::int8_t;

  static typename Isa::Floats widen(const Value* levels) { return Isa::widen_fp8(levels); }
};

/// Two pages of keys as a panel: a column is a channel.
template <typename Isa, typename Code>
struct KeySource {
  const typename Code::Value* first_page = nullptr;
  const typename Code::Value* second_page = nullptr;
  /// The distance from a page's keys to its values, which this source prefetches.
  std::int64_t values_start = 0;
  std::int64_t at = 0;

  void begin(std::int64_t column) {
    at = column * kPageTokens;
    __builtin_prefetch((column % 2 == 0 ? first_page : second_page) + values_start + at);
  }
  typename Isa::Floats load(int vector) {
    const int token = vector * Isa::kLanes;
    return Code::widen((token < kPageTokens ? first_page : second_page) + at + (token % kPageTokens));
  }
  [[nodiscard]] static Upcoming upcoming() { return {}; }
};

/// `kPanelRows` channels of a block's values as a panel: a column is a token.
template <typename Isa, typename Code>
struct ValueSource {
  /// The block's pages, and then those of the next block, whose keys this source prefetches.
  const typename Code::Value* const* pages = nullptr;
  std::int64_t values_start = 0;
  /// Where the panel's channels start among a page's values.
  std::int64_t offset = 0;
  const typename Code::Value* values = nullptr;

  void begin(std::uint64_t column) {
    const std::uint64_t at = offset + (column % kPageTokens * kPanelRows);
    values = pages[column / kPageTokens] + values_start + at;
    __builtin_prefetch(pages[kBlockPages + (column / kPageTokens)] + at);
  }
  typename Isa::Floats load(std::int64_t vector) { return Code::widen(values + (vector * Isa::kLanes)); }
  [[nodiscard]] static Upcoming upcoming() { return {}; }
};

template <typename Isa, typename Code>
class AttentionKernel {
 public:
  // The arrays are large, and only what the task needs is initialized.
  explicit AttentionKernel(const AttentionTask& task)
      : task_(task), shape_(task.shape), width_(round_up(shape_.head_dim, kPanelRows)) {}

  void run() {
    load_queries();
    const std::int64_t end = position(task_.rows - 1) + 1;
    for (std::int64_t first = first_visible(0) / kDepth * kDepth; first < end; first += kDepth) {
      const std::int64_t keys = std::min(kDepth, end - first);
      find_pages(first, end);
      score(keys);
      for (std::int64_t row = 0; row < task_.rows; ++row) weigh(row, first, round_up(keys, kPanelRows));
      gather(keys);
    }
    for (std::int64_t row = 0; row < task_.rows; ++row) {
      float* out = task_.out + offset(row, task_.out_stride);
      const float scale = 1 / sum_lanes<Isa>(totals_[row]);
      for (std::int64_t c = 0; c < shape_.head_dim; ++c) out[c] = sums_[(row * width_) + c] * scale;
    }
  }

 private:
  using Floats = typename Isa::Floats;
  using Value = typename Code::Value;
  static constexpr bool kHasScales = sizeof(Value) == 1;
  static constexpr float kHidden = -std::numeric_limits<float>::infinity();

  [[nodiscard]] std::int64_t token(std::int64_t row) const { return (task_.first_row + row) / task_.group; }
  [[nodiscard]] std::int64_t position(std::int64_t row) const { return positions_[row]; }
  [[nodiscard]] std::int64_t first_visible(std::int64_t row) const {
    return task_.window > 0 ? std::max<std::int64_t>(0, position(row) + 1 - task_.window) : 0;
  }
  [[nodiscard]] std::int64_t offset(std::int64_t row, std::int64_t stride) const {
    return (token(row) * stride) + ((task_.first_row + row) % task_.group * shape_.head_dim);
  }

  void load_queries() {
    const float scale = 1 / std::sqrt(task_.scale_dim);
    for (std::int64_t row = 0; row < task_.rows; ++row) {
      const float* query = task_.queries + offset(row, task_.query_stride);
      for (std::int64_t first = 0; first < shape_.head_dim; first += kDepth) {
        float* to = queries_[first / kDepth] + (row * kDepth);
        for (std::int64_t c = 0; c < std::min(kDepth, shape_.head_dim - first); ++c) to[c] = query[first + c] * scale;
      }
      positions_[row] = task_.position + token(row);
      // The maximum starts finite, so that a block whose scores are all hidden does not compute -inf - -inf.
      maxima_[row] = std::numeric_limits<float>::lowest();
      totals_[row] = Isa::broadcast(0);
      if (task_.sinks == nullptr) continue;
      maxima_[row] = task_.sinks[(task_.first_row + row) % task_.group];
      totals_[row][0] = 1;
    }
    std::fill_n(sums_, task_.rows * width_, 0.0F);
  }

  /// Looks up the pages of this block and the next. The last page stands in for those past the end.
  void find_pages(std::int64_t first, std::int64_t end) {
    for (std::int64_t i = 0; i < 2 * kBlockPages; ++i) {
      const int page = task_.pages[std::min(first + (i * kPageTokens), end - 1) / kPageTokens];
      pages_[i] = static_cast<const Value*>(task_.cache) + (page * shape_.size());
    }
    if constexpr (kHasScales) {
      widen_scales(shape_.key_scales(), key_scales_);
      widen_scales(shape_.value_scales(), value_scales_);
    }
  }

  void widen_scales(std::int64_t at, float* scales) const {
    for (std::int64_t i = 0; i < kBlockPages; ++i) {
      std::uint8_t codes[kPageTokens];
      std::memcpy(codes, pages_[i] + at, sizeof codes);
      for (const std::uint8_t code : codes) *scales++ = format::CacheScale{code}.value() / kWidenedFp8;
    }
  }

  void score(std::int64_t keys) {
    std::fill_n(scores_, task_.rows * kDepth, 0.0F);
    for (std::int64_t key = 0; key < keys; key += kPanelRows) {
      const Value* const* pages = pages_ + (key / kPageTokens);
      for (std::int64_t first = 0; first < shape_.head_dim; first += kDepth) {
        KeySource<Isa, Code> source{.first_page = pages[0] + (first * kPageTokens),
                                    .second_page = pages[1] + (first * kPageTokens),
                                    .values_start = shape_.values_start()};
        multiply_block<Isa>(source, {.rows = task_.rows,
                                     .depth = std::min(kDepth, shape_.head_dim - first),
                                     .x = queries_[first / kDepth],
                                     .y = scores_ + key,
                                     .y_stride = kDepth});
      }
    }
  }

  /// Turns a row's scores into softmax weights, and rescales its earlier sums if its maximum has grown.
  void weigh(std::int64_t row, std::int64_t first, std::int64_t count) {
    float* scores = scores_ + (row * kDepth);
    if constexpr (kHasScales) {
      for (std::int64_t i = 0; i < count; i += Isa::kLanes)
        store<Isa>(scores + i, load<Isa>(scores + i) * load<Isa>(key_scales_ + i));
    }
    if (task_.score_cap != 0) soft_cap<Isa>(scores, count, task_.score_cap);
    std::fill(scores, scores + std::clamp<std::int64_t>(first_visible(row) - first, 0, count), kHidden);
    std::fill(scores + std::clamp<std::int64_t>(position(row) + 1 - first, 0, count), scores + count, kHidden);

    Floats highest = Isa::broadcast(maxima_[row]);
    for (std::int64_t i = 0; i < count; i += Isa::kLanes) {
      const Floats score = load<Isa>(scores + i);
      highest = score > highest ? score : highest;
    }
    float maximum = highest[0];
    for (int lane = 1; lane < Isa::kLanes; ++lane) maximum = highest[lane] > maximum ? highest[lane] : maximum;

    Floats total = totals_[row];
    if (maximum > maxima_[row]) {
      const Floats factor = exp_nonpositive<Isa>(Isa::broadcast(maxima_[row] - maximum));
      float* sums = sums_ + (row * width_);
      for (std::int64_t c = 0; c < width_; c += Isa::kLanes) store<Isa>(sums + c, load<Isa>(sums + c) * factor);
      total *= factor;
      maxima_[row] = maximum;
    }
    for (std::int64_t i = 0; i < count; i += Isa::kLanes) {
      const Floats weight = exp_nonpositive<Isa>(load<Isa>(scores + i) - maximum);
      store<Isa>(scores + i, kHasScales ? weight * load<Isa>(value_scales_ + i) : weight);
      total += weight;
    }
    totals_[row] = total;
  }

  void gather(std::int64_t keys) {
    for (std::int64_t channel = 0; channel < width_; channel += kPanelRows) {
      ValueSource<Isa, Code> source{
          .pages = pages_, .values_start = shape_.values_start(), .offset = channel * kPageTokens};
      multiply_block<Isa>(source,
                          {.rows = task_.rows, .depth = keys, .x = scores_, .y = sums_ + channel, .y_stride = width_});
    }
  }

  const AttentionTask& task_;
  PageShape shape_;
  std::int64_t width_;
  const Value* pages_[2 * kBlockPages];
  std::int64_t positions_[kTaskQueries];
  float maxima_[kTaskQueries];
  alignas(kCacheLine) float key_scales_[kDepth];
  alignas(kCacheLine) float value_scales_[kDepth];
  alignas(kCacheLine) Floats totals_[kTaskQueries];
  alignas(kCacheLine) float queries_[kMaxHeadDim / kDepth][kTaskQueries * kDepth];
  alignas(kCacheLine) float scores_[kTaskQueries * kDepth];
  alignas(kCacheLine) float sums_[kTaskQueries * kMaxHeadDim];
};

template <typename Isa>
void attend(const AttentionTask& task) {
  if (task.shape.type == CacheType::kFp8) return AttentionKernel<Isa, Fp8CacheCode<Isa>>(task).run();
  if (task.dtype == DType::kBFloat16) return AttentionKernel<Isa, ExactCode<Isa, DType::kBFloat16>>(task).run();
  AttentionKernel<Isa, ExactCode<Isa, DType::kFloat16>>(task).run();
}

}  // namespace halfweight::cpu
