// The GPU's decode and prefill attention, against float64.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "backend/gpu/measure/attention_rig.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/fp8_cache.h"
#include "gpu/fixture.h"

namespace halfweight::test {
namespace {

bool has_unified_softmax() { return !runs(gpu::KernelSet::kPortable); }

using gpu::AttentionProblem;
using gpu::AttentionRig;
using gpu::HeadShape;
using gpu::pitch_of;
using Request = AttentionProblem::Request;

constexpr Half kNan = 0x7FFF;  // In both types.
/// e^200 is far past float32, and e^20 well within it, though past float16.
constexpr float kHuge = 200;
constexpr float kMiddling = 20;

struct Case {
  HeadShape shape;
  std::vector<Request> requests;
  /// Whether the qkv GEMM leaves its sums in bfloat16, as long as that is the model's type.
  bool rounds_sums = false;
  CacheType cache = CacheType::kHalf;
  int window = 0;
  float score_cap = 0;
  std::vector<float> sinks;
  int attention_splits = 64;
  /// Added to every score.
  float shift = 0;
  /// Added to the scores of one key of each request, if `outlier_at` names their positions.
  float outlier = 0;
  std::vector<int> outlier_at;

  [[nodiscard]] int first_visible(int position) const { return window > 0 ? std::max(0, position + 1 - window) : 0; }
};

struct Row {
  int request = 0;
  int position = 0;
};

enum Kind : std::uint8_t { kQuery, kKey, kValue };

/// A case's vectors, all exact in the 16-bit type. Each is a stretch of one random pool, but for channel 0: there all
/// queries have one value, so that a key can set the level of its scores.
class Vectors {
 public:
  Vectors(const Case& test, DType dtype) : case_(&test), dtype_(dtype), floats_(kStarts + gpu::kMaxHeadDim) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    for (float& value : floats_)
      value = to_float(to_half(std::ldexp(std::round(normal(random) * 1024), -10), dtype), dtype);
  }

  void write(Kind kind, Row row, int head, float* to) const {
    std::copy_n(&floats_[start(kind, row, head)], dim(), to);
    if (kind != kValue) to[0] = to_float(first_channel(kind, row), dtype_);
    // Values differ in size from token to token, so that a scale that is taken from the wrong row shows.
    for (int i = 0; kind == kValue && i < dim(); ++i) to[i] *= static_cast<float>(1 << (row.position % 3)) / 4;
  }
  /// A key or a value as the cache gives it back.
  void write_cached(Kind kind, Row row, int head, std::span<float> to) const {
    write(kind, row, head, to.data());
    if (case_->cache == CacheType::kFp8) format::round_for_cache(to);
  }

 private:
  static constexpr std::size_t kStarts = 16381;
  static constexpr float kQueryChannel = 16;

  [[nodiscard]] int dim() const { return case_->shape.head_dim; }

  static std::size_t start(Kind kind, Row row, int head) {
    std::uint64_t hash = 0;
    for (const int part : {int{kind}, row.request, row.position, head}) {
      hash = (hash + part + 1) * 0x9E3779B97F4A7C15U;
      hash ^= hash >> 32U;
    }
    return hash % kStarts;
  }

  [[nodiscard]] Half first_channel(Kind kind, Row row) const {
    if (kind == kQuery) return to_half(kQueryChannel, dtype_);
    const bool stands_out = !case_->outlier_at.empty() && case_->outlier_at[row.request] == row.position;
    const float level = case_->shift + (stands_out ? case_->outlier : 0);
    return to_half(level * std::sqrt(static_cast<float>(dim())) / kQueryChannel, dtype_);
  }

  const Case* case_;
  DType dtype_;
  std::vector<float> floats_;
};

struct Expected {
  double value = 0;
  /// The weighted mean of the values' magnitudes, which scales the rounding errors.
  double size = 0;
};

/// One case in one type, on the GPU and in float64.
class Trial {
 public:
  Trial(const Case& test, DType dtype, gpu::Stream stream)
      : case_(test),
        dtype_(dtype),
        stream_(stream),
        vectors_(test, dtype),
        rig_({.shape = test.shape,
              .dtype = dtype,
              .sum_type = rounds_sums() ? dtype : DType::kAuto,
              .cache = test.cache,
              .window = test.window,
              .score_cap = test.score_cap,
              .sinks = test.sinks,
              .requests = test.requests},
             test.attention_splits, 1, stream) {
    for (int request = 0; request < std::ssize(test.requests); ++request) {
      const auto [position, count] = test.requests[request];
      for (int i = 0; i < count; ++i) rows_.push_back({.request = request, .position = position + i});
    }
    upload_qkv();
    build_cache();
    expected_.resize(rows_.size() * width());
    parallel_for(std::ssize(rows_) * test.shape.heads, [&](std::int64_t i) {
      attend(rows_[i / test.shape.heads], static_cast<int>(i % test.shape.heads), &expected_[i * test.shape.head_dim]);
    });
  }

  /// Returns the heads that one launch recomputed.
  [[nodiscard]] std::int64_t check(bool unified) const {
    SCOPED_TRACE(unified ? "unified" : "synchronized");
    gpu::copy(rig_.cache().data(), cache_.data(), cache_.size(), stream_);
    const std::int64_t before = rig_.fallbacks();
    const std::vector<Half> out = run(unified);
    const std::int64_t fallbacks = rig_.fallbacks() - before;
    EXPECT_EQ(first_wrong(out), "");
    EXPECT_EQ(fallbacks, unified && has_unified_softmax() && !is_fp8() ? overflowing_heads() : 0);
    EXPECT_TRUE(out == run(unified)) << "a repeat differs";
    EXPECT_EQ(wrongly_cached(), 0);
    return fallbacks;
  }

 private:
  [[nodiscard]] int width() const { return case_.shape.heads * case_.shape.head_dim; }

  [[nodiscard]] bool rounds_sums() const { return case_.rounds_sums && dtype_ == DType::kBFloat16; }
  [[nodiscard]] bool is_fp8() const { return case_.cache == CacheType::kFp8; }

  /// The bytes of the cache at which a key or a value lies, and its scale if it has one.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> place(Kind kind, Row row, int kv_head) const {
    const gpu::CacheLayout layout = case_.shape.cache_layout(case_.cache);
    const int head_page = layout.head_page(rig_.page(row.request, row.position), kv_head);
    const std::int64_t index = gpu::CacheLayout::row(kind == kValue ? 1 : 0, row.position);
    const auto pages = static_cast<int>(std::ssize(cache_) / layout.page_bytes());
    return {(layout.start(head_page) + (index * layout.pitch())) * (is_fp8() ? 1 : 2),
            layout.scales(pages, head_page) + index};
  }

  /// A vector that is not `known` yet gets only its padding.
  void store(Kind kind, Row row, int kv_head, bool known) {
    std::vector<float> vector(case_.shape.cache_layout(case_.cache).pitch());
    vectors_.write(kind, row, kv_head, vector.data());
    const auto [first, scale_at] = place(kind, row, kv_head);
    const format::CacheScale scale = format::cache_scale(vector);
    if (is_fp8() && known) cache_[scale_at] = std::byte{scale.code};
    for (std::size_t i = known ? 0 : case_.shape.head_dim; i < vector.size(); ++i) {
      if (is_fp8()) cache_[first + i] = std::byte{scale.encode(vector[i])};
      if (!is_fp8()) reinterpret_cast<Half*>(&cache_[first])[i] = to_half(vector[i], dtype_);
    }
  }

  [[nodiscard]] std::vector<float> load(const std::vector<std::byte>& cache, Kind kind, Row row, int kv_head) const {
    std::vector<float> vector(case_.shape.head_dim);
    const auto [first, scale_at] = place(kind, row, kv_head);
    for (std::size_t i = 0; i < vector.size(); ++i) {
      vector[i] = is_fp8() ? format::CacheScale{std::to_integer<std::uint8_t>(cache[scale_at])}.decode(
                                 std::to_integer<std::uint8_t>(cache[first + i]))
                           : to_float(reinterpret_cast<const Half*>(&cache[first])[i], dtype_);
    }
    return vector;
  }

  void upload_qkv() const {
    std::vector<float> qkv(rig_.qkv().size());
    for (int i = 0; i < std::ssize(rows_); ++i) {
      float* to = gpu::row_at(qkv.data(), i, rig_.qkv_pitch());
      for (const Kind kind : {kQuery, kKey, kValue}) {
        const int heads = kind == kQuery ? case_.shape.heads : case_.shape.kv_heads;
        for (int head = 0; head < heads; ++head) {
          vectors_.write(kind, rows_[i], head, gpu::row_at(to, head, case_.shape.head_dim));
        }
        to += pitch_of(heads * case_.shape.head_dim);
      }
    }
    std::vector<Half> rounded(rounds_sums() ? qkv.size() : 0);
    for (std::size_t i = 0; i < rounded.size(); ++i) rounded[i] = to_half(qkv[i], dtype_);
    gpu::copy(rig_.qkv().data(), qkv.data(), qkv.size(), stream_);
    gpu::copy(reinterpret_cast<Half*>(rig_.qkv().data()), rounded.data(), rounded.size(), stream_);
    gpu::synchronize(stream_);
  }

  /// All past a request's cached tokens is NaN, as an earlier request may have left it. The padding of rows is zero.
  void build_cache() {
    cache_.assign(rig_.cache().size(), std::byte{0xFF});
    parallel_for(std::ssize(case_.requests), [&](std::int64_t request) {
      const auto [cached, count] = case_.requests[request];
      for (Row row{.request = static_cast<int>(request)}; row.position < cached + count; ++row.position) {
        for (int head = 0; head < case_.shape.kv_heads; ++head) {
          for (const Kind kind : {kKey, kValue}) store(kind, row, head, row.position < cached);
        }
      }
    });
  }

  void attend(Row row, int head, Expected* out) const {
    const int dim = case_.shape.head_dim;
    const int kv_head = head / case_.shape.group();
    std::vector<float> query(dim);
    std::vector<float> other(dim);
    vectors_.write(kQuery, row, head, query.data());
    double total = case_.sinks.empty() ? 0 : std::exp(double{case_.sinks[head]});
    for (Row key{row.request, case_.first_visible(row.position)}; key.position <= row.position; ++key.position) {
      vectors_.write_cached(kKey, key, kv_head, other);
      double score = 0;
      for (int i = 0; i < dim; ++i) score += double{query[i]} * other[i];
      score /= std::sqrt(dim);
      if (case_.score_cap != 0) score = case_.score_cap * std::tanh(score / case_.score_cap);
      const double weight = std::exp(score);  // float64 reaches e^709.
      total += weight;
      vectors_.write_cached(kValue, key, kv_head, other);
      for (int i = 0; i < dim; ++i) out[i].value += weight * other[i], out[i].size += weight * std::abs(other[i]);
    }
    for (int i = 0; i < dim; ++i) out[i].value /= total, out[i].size /= total;
  }

  [[nodiscard]] std::vector<Half> run(bool unified) const {
    const std::vector<Half> unwritten(rows_.size() * pitch_of(width()), kNan);
    gpu::copy(rig_.out().data(), unwritten.data(), unwritten.size(), stream_);
    gpu::synchronize(stream_);
    rig_.launch(unified);
    return gpu::download(rig_.out().data(), unwritten.size(), stream_);
  }

  [[nodiscard]] std::string first_wrong(const std::vector<Half>& out) const {
    // The weights and the result are each rounded to the 16-bit type. A score of 200 is off by some ulps of float32,
    // and weights below float16's range are lost.
    const double relative = (2 * (dtype_ == DType::kBFloat16 ? 0x1p-8 : 0x1p-11)) + 0x1p-10;
    constexpr double kAbsolute = 0x1p-13;
    for (std::int64_t i = 0; i < std::ssize(expected_); ++i) {
      const Row row = rows_[i / width()];
      const float value = to_float(gpu::row_at(out.data(), i / width(), pitch_of(width()))[i % width()], dtype_);
      if (std::abs(value - expected_[i].value) <= (relative * expected_[i].size) + kAbsolute) continue;
      return text("request ", row.request, " (", rig_.splits(row.request), " splits), position ", row.position,
                  ", head ", i % width() / case_.shape.head_dim, ", channel ", i % case_.shape.head_dim, " is ", value,
                  ", not ", expected_[i].value);
    }
    return "";
  }

  /// The reference is the score of the first visible key or the newest, and a lone split needs none.
  [[nodiscard]] std::int64_t overflowing_heads() const {
    std::int64_t heads = 0;
    for (int request = 0; case_.outlier == kHuge && request < std::ssize(case_.requests); ++request) {
      const int newest = case_.requests[request].position;
      const int at = case_.outlier_at[request];
      if (rig_.splits(request) > 1 && at > case_.first_visible(newest) && at < newest) heads += case_.shape.heads;
    }
    return heads;
  }

  [[nodiscard]] int wrongly_cached() const {
    const std::vector<std::byte> cache = gpu::download(rig_.cache().data(), cache_.size(), stream_);
    std::vector<float> expected(case_.shape.head_dim);
    int wrong = 0;
    for (const Row& row : rows_) {
      for (int head = 0; head < case_.shape.kv_heads; ++head) {
        for (const Kind kind : {kKey, kValue}) {
          vectors_.write_cached(kind, row, head, expected);
          if (load(cache, kind, row, head) != expected) ++wrong;
        }
      }
    }
    return wrong;
  }

  Case case_;
  DType dtype_;
  gpu::Stream stream_;
  Vectors vectors_;
  AttentionRig rig_;
  std::vector<Row> rows_;
  std::vector<std::byte> cache_;
  std::vector<Expected> expected_;
};

class GpuAttention : public GpuTest {
 protected:
  /// In both types and with both kinds of softmax. Returns all fallbacks.
  std::int64_t check(const Case& test) {
    std::int64_t fallbacks = 0;
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      SCOPED_TRACE(text(test.shape.heads, "/", test.shape.kv_heads, " heads of ", test.shape.head_dim, ", ",
                        dtype == DType::kBFloat16 ? "bfloat16" : "float16",
                        test.cache == CacheType::kFp8 ? ", FP8 cache" : "", ", cap ", test.score_cap, ", window ",
                        test.window, ", splits ", test.attention_splits, ", shift ", test.shift, ", outlier ",
                        test.outlier));
      const Trial trial(test, dtype, stream());
      fallbacks += trial.check(true);
      if (test.cache == CacheType::kHalf) fallbacks += trial.check(false);
    }
    return fallbacks;
  }
};

/// Decoding at the edges of pages; prompts from the start, and in chunks that cross items and tiles.
const std::vector<Request> kRagged = {{0}, {1}, {15}, {16}, {17}, {1100}, {63}, {300}, {0, 2}, {0, 131}, {250, 19}};
/// Drafts and chunks of prompts, after contexts that are long enough to be split.
const std::vector<Request> kContinued = {{900}, {2500, 5}, {40, 8}, {1023, 35}};
constexpr CacheType kCaches[] = {CacheType::kHalf, CacheType::kFp8};

/// A request for each position of the outlier.
Case with_outliers(const HeadShape& shape, Request request, int splits, float outlier, std::vector<int> positions) {
  return {.shape = shape,
          .requests = std::vector(positions.size(), request),
          .attention_splits = splits * static_cast<int>(positions.size()),
          .outlier = outlier,
          .outlier_at = std::move(positions)};
}

std::vector<int> every_position(int count) {
  std::vector<int> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

TEST_F(GpuAttention, TakesEveryHeadSizeAndGroupOnRaggedBatches) {
  for (const HeadShape& shape : {HeadShape{3, 3, 64},
                                 {4, 2, 80},
                                 {9, 3, 96},
                                 {8, 2, 128},
                                 {7, 1, 128},
                                 {8, 1, 160},
                                 {9, 1, 64},
                                 {32, 2, 128},
                                 {3, 1, 18},
                                 {2, 2, 256},
                                 {16, 1, 256}}) {
    for (const CacheType cache : kCaches) check({.shape = shape, .requests = kRagged, .cache = cache});
  }
}

TEST_F(GpuAttention, TakesEveryWindowAndCountOfSplits) {
  for (const int window : {1, 16, 37, 200}) {
    for (const CacheType cache : kCaches)
      check({.shape = {4, 2, 128}, .requests = kRagged, .cache = cache, .window = window});
  }
  check({.shape = {4, 2, 64}, .requests = {{18000}}, .cache = CacheType::kFp8, .attention_splits = 1});
  // One split makes a warp look up its pages twice; the most splits make the last one gather in several rounds.
  for (const int splits : {1, 2, 17, 18, 132})
    check({.shape = {4, 2, 64}, .requests = {{18000}}, .attention_splits = splits});
  check({.shape = {4, 2, 64}, .requests = {{700}, {5}, {2000}, {1}, {2}, {3}, {4}, {6}, {300}}});  // Padded to 16 rows.
}

TEST_F(GpuAttention, SplitsTheContextsOfDraftsAndChunks) {
  for (const CacheType cache : kCaches) {
    for (const HeadShape& shape : {HeadShape{6, 2, 64}, {4, 1, 128}, {2, 1, 256}}) {
      check({.shape = shape, .requests = kContinued, .cache = cache});
    }
    // The splits are made for a layer that sees everything, so a window leaves most of them without keys.
    check({.shape = {4, 1, 128}, .requests = kContinued, .cache = cache, .window = 300});
  }
}

TEST_F(GpuAttention, GivesEachBlockSeveralItemsOfPrompts) {
  std::vector<Request> requests = {{0, 140}, {140, 20}};
  for (int i = 0; i < 100; ++i) requests.push_back({i % 10 == 0 ? 140 : i % 7, 2 + (i % 5)});
  for (const CacheType cache : kCaches) {
    for (const int dim : {64, 128, 256}) check({.shape = {8, 4, dim}, .requests = requests, .cache = cache});
  }
}

TEST_F(GpuAttention, WidensAnFp8CacheOnceForALongPrompt) {
  for (const int dim : {24, 128, 256}) {
    check({.shape = {dim < 64 ? 32 : 16, dim < 64 ? 2 : 1, dim},
           .requests = {{50}, {260, 60}, {0, 3}},
           .cache = CacheType::kFp8});
  }
}

TEST_F(GpuAttention, ReadsSumsInBfloat16) {
  for (const auto& requests : {kRagged, kContinued})
    check({.shape = {4, 2, 128}, .requests = requests, .rounds_sums = true});
}

TEST_F(GpuAttention, TakesSoftCapsAndSinks) {
  for (const auto& requests : {kRagged, kContinued}) {
    for (const CacheType cache : kCaches) {
      check({.shape = {2, 1, 256}, .requests = requests, .cache = cache, .score_cap = 2});
      check({.shape = {10, 1, 64}, .requests = requests, .cache = cache, .sinks = {0, 3, -2, 8, -200, 1, 30, 5, 6, 2}});
    }
    check({.shape = {2, 2, 128}, .requests = requests, .score_cap = 50, .shift = 40});
  }
}

TEST_F(GpuAttention, IsUnmovedByShiftedScores) {
  for (const float shift : {kHuge, -kHuge}) {
    for (const int dim : {64, 128, 256}) check({.shape = {4, 2, dim}, .requests = kRagged, .shift = shift});
    check({.shape = {4, 1, 128}, .requests = kRagged, .window = 100, .shift = shift});
  }
}

TEST_F(GpuAttention, FallsBackOnlyForAnOutlierThatOverflows) {
  // Splits begin and end with pages.
  std::vector<int> page_edges;
  for (int first = 0; first < 68 * kPageTokens; first += kPageTokens) {
    page_edges.insert(page_edges.end(), {first, first + kPageTokens - 1});
  }
  for (const float outlier : {kHuge, kMiddling}) {
    Case windowed = with_outliers({9, 1, 64}, {149}, 2, outlier, every_position(150));
    windowed.window = 130;
    windowed.shift = -kHuge;
    for (const Case& test :
         {with_outliers({4, 1, 128}, {199}, 3, outlier, every_position(200)),
          with_outliers({1, 1, 64}, {page_edges.back()}, 17, outlier, page_edges),
          with_outliers({4, 2, 256}, {199}, 3, outlier, {0, 1, 63, 64, 127, 128, 198, 199}), windowed}) {
      EXPECT_EQ(check(test) > 0, outlier == kHuge && has_unified_softmax());
    }
    check(with_outliers({2, 1, 128}, {69}, 1, outlier, every_position(70)));
  }
}

TEST_F(GpuAttention, PrefillTakesAnOutlier) {
  for (const float outlier : {kHuge, kMiddling}) {
    for (const int dim : {64, 128, 256}) {
      check(with_outliers({1, 1, dim}, {120, 150}, 1, outlier, {0, 16, 63, 64, 119, 120, 127, 128, 248, 256, 269}));
    }
  }
}

}  // namespace
}  // namespace halfweight::test
