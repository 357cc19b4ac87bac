#include "prune/calibration.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "backend/backend.h"
#include "backend/cpu/memory.h"
#include "base/parallel.h"
#include "base/portable.h"
#include "base/text.h"
#include "checkpoint/json.h"
#include "engine/validation.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

// 64 times what the papers use.
constexpr std::int64_t kMaxTokens = 1 << 24;
constexpr int kTokensPerRun = 1024;

std::vector<Token> checked_tokens(const Windows& windows, const Model& model) {
  std::vector<Token> tokens;
  for (const std::vector<Token>& window : windows) {
    if (std::ssize(window) > model.max_positions) {
      throw InvalidArgument(text("a calibration window has ", window.size(), " tokens, but the model's context is ",
                                 model.max_positions, "; lower --window"));
    }
    tokens.insert(tokens.end(), window.begin(), window.end());
  }
  if (tokens.empty()) throw InvalidArgument("the calibration windows hold no token; give some text, or none at all");
  check_calibration_size(std::ssize(tokens), model);
  check_tokens(tokens, "the calibration", model.plan.vocab_size);
  return tokens;
}

// All that comes before the first block.
class Embedder {
 public:
  explicit Embedder(const Model& model) : model_(&model), embed_(&std::get<Embed>(model.plan.operations.front())) {
    if (!embed_->to_branch) return;
    const Linear& projection = matrix_of(model.plan.operations[1]);
    columns_.resize(projection.columns);
    for (int row = 0; row < projection.rows(); ++row) {
      const std::vector<float> values = read_row(projection, row);
      for (int column = 0; column < projection.columns; ++column) columns_[column].push_back(values[column]);
    }
  }

  void add(Token token, int position, float* stream) const {
    const std::vector<float> embedding = read_row(embed_->table, token);
    if (!embed_->to_branch) add_multiple(1, embedding, stream);
    for (std::size_t i = 0; i < columns_.size(); ++i) add_multiple(embedding[i], columns_[i], stream);
    if (!embed_->positions.parts.empty()) add_multiple(1, read_row(embed_->positions, position), stream);
  }

 private:
  static void add_multiple(float factor, std::span<const float> values, float* sums) {
    for (std::size_t i = 0; i < values.size(); ++i) sums[i] += factor * values[i];
  }

  [[nodiscard]] std::vector<float> read_row(const Linear& linear, int row) const {
    const DType dtype = model_->plan.dtype;
    const LinearPart& part = linear.parts.front();
    std::vector<Half> stored(linear.columns);
    model_->tensors->read_rows(part.weight, part.first_row + row, dtype, stored);
    std::vector<float> values(stored.size());
    std::ranges::transform(stored, values.begin(), [dtype](Half value) { return to_float(value, dtype); });
    return values;
  }

  const Model* model_;
  const Embed* embed_;
  /// Of the projection that follows the embedding, if there is one.
  std::vector<std::vector<float>> columns_;
};

void check_finite(const Plan& block, const Taps& taps) {
  for (std::size_t i = 0; i < taps.size(); ++i) {
    if (std::ranges::all_of(taps[i], [](double sum) { return sum <= std::numeric_limits<float>::max(); })) continue;
    throw Error(text(
        "the input of ", shown(matrix_of(block.operations[i]).parts.front().weight), " overflowed during calibration; ",
        block.dtype == DType::kFloat16 ? "use --dtype bfloat16" : "check the checkpoint's weights and config"));
  }
}

}  // namespace

void check_calibration_size(std::int64_t tokens, const Model& model) {
  constexpr std::string_view kRemedy = "lower --samples or --window";
  if (tokens > kMaxTokens) {
    throw InvalidArgument(
        text("a calibration of ", tokens, " tokens is past the limit of ", kMaxTokens, "; ", kRemedy));
  }
  cpu::require_memory(tokens * model.plan.hidden_size * std::int64_t{sizeof(float)},
                      text("a calibration of ", tokens, " tokens"), kRemedy);
}

Calibration::Calibration(const Model& model, const Windows& windows, Device device, std::function<void()> tick)
    : device_(device), tick_(std::move(tick)), hidden_size_(model.plan.hidden_size) {
  const std::vector<Token> tokens = checked_tokens(windows, model);
  for (const std::vector<Token>& window : windows) {
    if (!window.empty()) lengths_.push_back(static_cast<int>(window.size()));
  }
  std::vector<int> positions;
  for (const int length : lengths_) {
    for (int position = 0; position < length; ++position) positions.push_back(position);
  }
  stream_.resize(tokens.size() * hidden_size_);
  const Embedder embedder(model);
  for (std::int64_t first = 0; first < std::ssize(tokens); first += kTokensPerRun) {
    parallel_for(std::min<std::int64_t>(kTokensPerRun, std::ssize(tokens) - first), [&](std::int64_t i) {
      embedder.add(tokens[first + i], positions[first + i], &stream_[(first + i) * hidden_size_]);
    });
    tick_();
  }
}

Taps Calibration::measure(const Plan& block, const TensorSource& tensors) {
  Taps taps;
  for (const Operation& operation : block.operations) taps.emplace_back(matrix_of(operation).columns);
  run(block, tensors, taps);
  check_finite(block, taps);
  return taps;
}

void Calibration::advance(const Plan& block, const TensorSource& tensors) { run(block, tensors, {}); }

void Calibration::run(const Plan& block, const TensorSource& tensors, std::span<std::vector<double>> taps) {
  const int longest = std::ranges::max(lengths_);
  const BackendOptions options{
      .format = Format::kDense,  // Long runs are bound by arithmetic, not by the weights' size.
      .max_slots = 1,
      .max_tokens = std::min(longest, kTokensPerRun),
      .max_queries = 1,
      .max_positions = longest,
      .token_count = block.vocab_size};
  const std::unique_ptr<Backend> backend = make_backend(device_, block, tensors, options, {});
  // Windows run one after another, so they all use the same pages.
  std::vector<int> pages(ceil_div(longest, kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  backend->allocate_cache(static_cast<int>(pages.size()));

  std::vector<float> copy;
  std::span<float> rest = stream_;
  for (const int length : lengths_) {
    for (int position = 0; position < length; position += options.max_tokens) {
      const Segment segment{
          .position = position, .count = std::min(options.max_tokens, length - position), .pages = pages};
      const std::span<float> rows = rest.first(segment.count * hidden_size_);
      rest = rest.subspan(rows.size());
      if (!taps.empty()) copy.assign(rows.begin(), rows.end());
      backend->run_block({&segment, 1}, taps.empty() ? rows : std::span(copy), taps);
      tick_();
    }
  }
}

}  // namespace halfweight
