#include "halfweight/engine.h"

#include <algorithm>
#include <exception>
#include <iterator>
#include <optional>
#include <random>
#include <utility>

#include "backend/backend.h"
#include "engine/scheduler.h"
#include "engine/sizing.h"
#include "engine/validation.h"
#include "model/model.h"

namespace halfweight {
namespace {

std::int64_t dense_step_weight_bytes(const Plan& plan) {
  std::int64_t weights = 0;
  for (const Operation& operation : plan.operations) {
    if (std::holds_alternative<Embed>(operation)) continue;
    const Linear& matrix = matrix_of(operation);
    weights += std::int64_t{matrix.rows()} * matrix.columns;
  }
  return weights * std::int64_t{sizeof(Half)};
}

std::string overflow_message(DType dtype) {
  return text("the model's logits are not finite: ",
              dtype == DType::kFloat16 ? "an activation overflowed float16; use --dtype bfloat16"
                                       : "an activation overflowed; check the checkpoint's weights and config");
}

template <typename T>
void append(std::vector<T>& to, std::vector<T>& from) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
}

}  // namespace

class Engine::Impl {
 public:
  Impl(const ModelSource& source, EngineOptions options, int token_count, const Progress& progress) {
    check_options(options, token_count);
    if (options.techniques != Techniques{}) require_gpu(options.device, "the CPU has no techniques to switch off");
    options.device = resolve_device(options.device);
    const Model model = open_model(source, options.dtype);
    BackendOptions bounds = backend_options(options, model.max_positions, model.plan.vocab_size, token_count);
    backend_ = make_backend(options.device, model.plan, *model.tensors, bounds, progress);

    const Footprint footprint = backend_->footprint();
    const int pages = cache_pages(options, bounds, footprint.page_bytes, backend_->free_bytes());
    backend_->allocate_cache(pages);
    bounds.max_positions = std::min(bounds.max_positions, pages * kPageTokens);
    scheduler_.emplace(*backend_, SchedulerOptions{.backend = bounds,
                                                   .pages = pages,
                                                   .eos_token_ids = model.eos_token_ids,
                                                   .overflow_message = overflow_message(model.plan.dtype)});

    info_ = {.device = options.device,
             .device_name = backend_->device_name(),
             .dtype = model.plan.dtype,
             .vocab_size = model.plan.vocab_size,
             .max_model_len = bounds.max_positions,
             .max_num_seqs = bounds.max_slots,
             .max_num_batched_tokens = bounds.max_tokens,
             .kv_cache_tokens = std::int64_t{pages} * kPageTokens,
             .kv_bytes_per_token = footprint.page_bytes / kPageTokens,
             .weight_bytes = footprint.weight_bytes,
             .step_weight_bytes = footprint.step_weight_bytes,
             .dense_step_weight_bytes = dense_step_weight_bytes(model.plan),
             .eos_token_ids = model.eos_token_ids,
             .notices = model.notices};
    if (options.max_model_len == 0 && info_.max_model_len < model.max_positions) {
      info_.notices.push_back(text("the context is capped at ", info_.max_model_len, " of the model's ",
                                   model.max_positions,
                                   " tokens to fit the KV cache; raise --kv-cache-tokens for more"));
    }
  }

  [[nodiscard]] const EngineInfo& info() const { return info_; }
  [[nodiscard]] EngineStats stats() const { return backend_->stats(); }
  [[nodiscard]] bool busy() const { return scheduler_->busy(); }
  void abort(RequestId request) { scheduler_->remove(request); }

  RequestId add(std::vector<Token> prompt, const SamplingParams& params) {
    SamplingParams checked = checked_request(prompt, params, info_);
    if (!checked.seed) checked.seed = std::uniform_int_distribution<std::uint64_t>()(entropy_);
    return scheduler_->add(std::move(prompt), std::move(checked));
  }

  std::vector<Output> step() {
    // After a failure, the cache no longer holds what the scheduler believes it does.
    if (failure_) std::rethrow_exception(failure_);
    try {
      return scheduler_->step();
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

 private:
  EngineInfo info_;
  std::unique_ptr<Backend> backend_;
  std::optional<Scheduler> scheduler_;
  std::random_device entropy_;
  std::exception_ptr failure_;
};

Engine::Engine(const ModelSource& source, const EngineOptions& options, int token_count, const Progress& progress)
    : impl_(std::make_unique<Impl>(source, options, token_count, progress)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return impl_->info(); }
EngineStats Engine::stats() const { return impl_->stats(); }
RequestId Engine::add(std::vector<Token> prompt, const SamplingParams& params) {
  return impl_->add(std::move(prompt), params);
}
void Engine::abort(RequestId request) { impl_->abort(request); }
bool Engine::busy() const { return impl_->busy(); }
std::vector<Output> Engine::step() { return impl_->step(); }

std::vector<Output> Engine::generate(const std::vector<std::vector<Token>>& prompts, const SamplingParams& params) {
  if (busy()) throw InvalidArgument("generate needs an idle engine; finish or abort the requests that were added");
  std::vector<Output> outputs;
  outputs.reserve(prompts.size());
  try {
    for (const auto& prompt : prompts) outputs.push_back({.request = add(prompt, params)});
    while (busy()) {
      for (Output& news : step()) {
        Output& whole = *std::ranges::lower_bound(outputs, news.request, {}, &Output::request);
        append(whole.tokens, news.tokens);
        append(whole.logprobs, news.logprobs);
        append(whole.prompt_logprobs, news.prompt_logprobs);
        whole.finish_reason = news.finish_reason;
        whole.error = std::move(news.error);
      }
    }
  } catch (...) {
    for (const Output& output : outputs) abort(output.request);
    throw;
  }
  return outputs;
}

}  // namespace halfweight
