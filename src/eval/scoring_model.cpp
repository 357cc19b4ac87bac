#include "eval/scoring_model.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "format/fp8_activations.h"

namespace halfweight::eval {
namespace {

/// With this many tokens in a step, FP8 activations apply to every kind of weights.
constexpr int kFp8StepTokens = format::kFp8TokensForAnyWeights;

bool has_fp8_activations(const Plan& plan) {
  return std::ranges::any_of(plan.matrices, &PlannedMatrix::fp8_activations);
}

/// Fills each step up with prompts of token 0, which have slots and pages of their own and are never sampled.
class PaddingBackend final : public Backend {
 public:
  PaddingBackend(Device device, const Plan& plan, const TensorSource& tensors, BackendOptions options,
                 const Progress& progress)
      : step_tokens_(std::min(kFp8StepTokens, options.max_tokens)),
        first_slot_(options.max_slots),
        prompt_tokens_(std::min(kFp8StepTokens, options.max_positions)),
        prompt_pages_(ceil_div(prompt_tokens_, kPageTokens)) {
    const int prompts = ceil_div(step_tokens_, prompt_tokens_);
    pages_.resize(static_cast<std::size_t>(prompts) * prompt_pages_);
    options.max_slots += prompts;
    options.max_samples += prompts;
    options.max_tokens += prompts;
    backend_ = make_backend(device, plan, tensors, options, progress);
  }

  [[nodiscard]] std::string device_name() const override { return backend_->device_name(); }
  [[nodiscard]] std::vector<std::string> notices() const override { return backend_->notices(); }
  [[nodiscard]] Footprint footprint() const override { return backend_->footprint(); }
  [[nodiscard]] std::int64_t free_bytes() const override {
    return std::max<std::int64_t>(0, backend_->free_bytes() - (std::ssize(pages_) * footprint().page_bytes));
  }
  void allocate_cache(int pages) override {
    std::iota(pages_.begin(), pages_.end(), pages);
    backend_->allocate_cache(pages + static_cast<int>(pages_.size()));
  }
  [[nodiscard]] int pipeline_depth() const override { return backend_->pipeline_depth(); }
  std::vector<SampleResult> collect() override { return backend_->collect(); }
  [[nodiscard]] std::span<const float> logits() const override { return backend_->logits(); }

  void submit(const Step& step) override {
    Step padded = step;
    std::span<const int> pages = pages_;
    for (int slot = first_slot_; std::ssize(padded.tokens) < step_tokens_; ++slot) {
      // A segment of one token would have to come before the others.
      const int count = std::clamp(step_tokens_ - static_cast<int>(padded.tokens.size()), 2, prompt_tokens_);
      padded.segments.push_back({.slot = slot, .count = count, .pages = pages.first(prompt_pages_)});
      padded.tokens.resize(padded.tokens.size() + count);
      pages = pages.subspan(prompt_pages_);
    }
    backend_->submit(padded);
  }

 private:
  int step_tokens_;
  int first_slot_;
  /// The size of each prompt of the padding.
  int prompt_tokens_;
  int prompt_pages_;
  std::vector<int> pages_;
  std::unique_ptr<Backend> backend_;
};

std::unique_ptr<Backend> make_scoring_backend(Device device, const Plan& plan, const TensorSource& tensors,
                                              const BackendOptions& options, const Progress& progress) {
  if (!has_fp8_activations(plan)) return make_backend(device, plan, tensors, options, progress);
  return std::make_unique<PaddingBackend>(device, plan, tensors, options, progress);
}

}  // namespace

EngineOptions one_window_options(const Plan& plan, EngineOptions options, int context) {
  options.max_model_len = context;
  options.max_num_seqs = 1;
  if (!has_fp8_activations(plan)) return options;
  // A step scores at least as many tokens as it has slots, so this leaves less to pad.
  options.max_num_seqs = kFp8StepTokens;
  if (options.kv_cache_tokens == 0) options.kv_cache_tokens = context;
  return options;
}

LoadedModel load_for_scoring(const ModelSource& source, const EngineOptions& options, const Progress& progress) {
  return load_model(source, options, 0, progress, make_scoring_backend, /*frees_windows=*/false);
}

}  // namespace halfweight::eval
