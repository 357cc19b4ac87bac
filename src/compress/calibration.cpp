#include "compress/calibration.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/portable.h"
#include "base/text.h"
#include "engine/validation.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

// 64 times what the papers use.
constexpr std::int64_t kMaxTokens = 1 << 24;
constexpr std::string_view kRemedy = "lower --samples or --window";
// A batch is one call of the back end. On the GPU, it is long enough to repay unpacking weights and updating Hessians.
constexpr int kCpuBatchTokens = 1024;
constexpr int kGpuBatchTokens = 8192;
constexpr int kBatchWindows = 32;

// A tap that has no sums of its own.
class CallingTap final : public Tap {
 public:
  explicit CallingTap(std::function<void(const TapInput&)> call) : call_(std::move(call)) {}

  void add(const TapInput& input) override { call_(input); }
  [[nodiscard]] std::vector<double> squares() const override { return {}; }

 private:
  std::function<void(const TapInput&)> call_;
};

// Returns the number of tokens in all windows.
std::int64_t check_windows(const Windows& windows, const Model& model, Device device) {
  std::int64_t tokens = 0;
  for (const std::vector<Token>& window : windows) {
    if (std::ssize(window) > model.max_positions) {
      throw InvalidArgument(text("a calibration window has ", window.size(), " tokens, but the model's context is ",
                                 model.max_positions, "; lower --window"));
    }
    check_tokens(window, "the calibration", model.plan.vocab_size);
    tokens += std::ssize(window);
  }
  if (tokens == 0) throw InvalidArgument("the calibration windows hold no token; give some text, or none at all");
  check_calibration_size(tokens, model, device);
  return tokens;
}

void require_host_memory(std::int64_t tokens, std::int64_t values) {
  require_memory(values * std::int64_t{sizeof(float)}, text("a calibration of ", tokens, " tokens"), kRemedy);
}

}  // namespace

void check_calibration_size(std::int64_t tokens, const Model& model, Device device) {
  if (tokens > kMaxTokens) {
    throw InvalidArgument(
        text("a calibration of ", tokens, " tokens is past the limit of ", kMaxTokens, "; ", kRemedy));
  }
  if (device == Device::kCpu) require_host_memory(tokens, tokens * model.plan.hidden_size);
}

Calibration::Calibration(const Model& model, const Windows& windows, Device device, const Progress& progress,
                         bool follows_source)
    : device_(device), workbench_(pruning::make_workbench(device)), hidden_size_(model.plan.hidden_size) {
  const std::int64_t tokens = check_windows(windows, model, device);
  plan_batches(windows);
  const std::int64_t values = tokens * hidden_size_;
  const std::int64_t batch_values = options_.max_tokens * hidden_size_;
  const std::int64_t held = follows_source ? (2 * values) + batch_values : values;
  std::span<float> memory = workbench_->allocate_residual(held);
  if (memory.empty()) {
    require_host_memory(tokens, held);
    host_residual_ = Buffer<float>(held, Paging::kHuge);
    memory = std::span(host_residual_.data(), held);
  }
  residual_ = memory.first(values);

  std::int64_t done = 0;
  const Tick tick = [&] {
    if (progress) progress("Embedding calibration text", ++done, batches() * (follows_source ? 2 : 1));
  };
  const Plan embedding = embedding_plan(model.plan);
  run(embedding, *model.tensors, residual_, {}, tick);
  if (!follows_source) return;
  source_residual_ = memory.subspan(values, values);
  block_output_ = memory.last(batch_values);
  run(embedding, *model.tensors, source_residual_, {}, tick);
}

// Every batch reuses the KV cache's pages from the first on. A window that is longer than a batch fills whole batches,
// and its last piece starts another. So every piece gets the same pages, and finds the window's earlier tokens there.
void Calibration::plan_batches(const Windows& windows) {
  const int batch_tokens = device_ == Device::kCuda ? kGpuBatchTokens : kCpuBatchTokens;
  const auto longest = static_cast<int>(std::ranges::max_element(windows, {}, std::ranges::size)->size());
  pages_.resize(ceil_div(longest, kPageTokens) + (batch_tokens / kPageTokens) + kBatchWindows);
  std::iota(pages_.begin(), pages_.end(), 0);
  options_ = {.max_slots = kBatchWindows, .max_samples = kBatchWindows, .max_positions = longest, .token_count = 1};

  std::span<const int> free_pages;
  for (const std::vector<Token>& window : windows) {
    const auto length = static_cast<int>(window.size());
    if (length > 0) ++windows_;
    for (int position = 0; position < length; position += batch_tokens) {
      const int count = std::min(batch_tokens, length - position);
      if (batches_.empty() || std::ssize(batches_.back().tokens) + count > batch_tokens ||
          batches_.back().segments.size() == kBatchWindows) {
        batches_.emplace_back();
        free_pages = pages_;
      }
      Step& batch = batches_.back();
      const std::span<const int> pages = free_pages.first(ceil_div(position + count, kPageTokens));
      free_pages = free_pages.subspan(pages.size());
      batch.segments.push_back(
          {.slot = static_cast<int>(batch.segments.size()), .position = position, .count = count, .pages = pages});
      batch.tokens.insert(batch.tokens.end(), window.begin() + position, window.begin() + position + count);
      options_.max_tokens = std::max(options_.max_tokens, static_cast<int>(batch.tokens.size()));
    }
  }
}

void Calibration::observe(const Plan& block, const TensorSource& tensors, std::span<Tap* const> taps,
                          const Tick& tick) {
  run(block, tensors, residual_, taps, tick);
}

void Calibration::advance(const Plan& block, const TensorSource& tensors, const Tick& tick) {
  run(block, tensors, residual_, {}, tick);
}

void Calibration::advance_source(const Plan& block, const TensorSource& tensors, const Tick& tick) {
  if (!source_residual_.empty()) run(block, tensors, source_residual_, {}, tick);
}

// A run gives either the block's output or its taps' inputs, so each batch runs twice.
void Calibration::observe_drift(const Plan& block, const TensorSource& tensors, MatrixId id, const DriftVisitor& visit,
                                const Tick& tick) {
  const auto observe_batch = [&](CalibrationRunner& runner, const Step& batch, std::size_t first) {
    const std::span<float> input = residual_.subspan(first, values_of(batch));
    const std::span<float> output = block_output_.first(input.size());
    workbench_->copy_residual(input, output);
    runner.run(batch, output, {});

    CallingTap ignoring([](const TapInput&) {});
    CallingTap visiting([&](const TapInput& x) { visit(x, source_residual_.subspan(first, input.size()), output); });
    std::vector<Tap*> taps(block.matrices.size(), &ignoring);
    taps[id] = &visiting;
    runner.run(batch, input, taps);
  };
  for_each_batch(block, tensors, observe_batch, tick);
}

void Calibration::for_each_batch(Plan part, const TensorSource& tensors, const Body& body, const Tick& tick) {
  assign_storage(part, Format::kDense);  // Long batches are bound by arithmetic, not by the weights' size.
  const auto runner = make_calibration_runner(device_, part, tensors, options_, static_cast<int>(pages_.size()));
  for (std::size_t first = 0; const Step& batch : batches_) {
    body(*runner, batch, first);
    first += values_of(batch);
    tick();
  }
}

void Calibration::run(const Plan& part, const TensorSource& tensors, std::span<float> residual,
                      std::span<Tap* const> taps, const Tick& tick) {
  const auto run_batch = [&](CalibrationRunner& runner, const Step& batch, std::size_t first) {
    runner.run(batch, residual.subspan(first, values_of(batch)), taps);
  };
  for_each_batch(part, tensors, run_batch, tick);
}

}  // namespace halfweight
