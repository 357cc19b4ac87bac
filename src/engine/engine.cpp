#include "halfweight/engine.h"

#include <exception>
#include <utility>

#include "engine/loading.h"
#include "engine/outputs.h"
#include "engine/validation.h"

namespace halfweight {

struct Engine::Impl {
  explicit Impl(LoadedModel loaded) : model(std::move(loaded)), scheduler(*model.backend, model.scheduling) {}

  LoadedModel model;
  Scheduler scheduler;
  RequestId next_id = 0;
  std::exception_ptr failure;
};

Engine::Engine(const ModelSource& source, const EngineOptions& options, int token_count, const Progress& progress)
    : Engine(load_model(source, options, token_count, progress)) {}
Engine::Engine(LoadedModel&& model) : impl_(std::make_unique<Impl>(std::move(model))) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return impl_->model.info; }
EngineStats Engine::stats() const { return impl_->model.backend->stats(); }
EngineMetrics Engine::metrics() const { return impl_->scheduler.metrics(); }
void Engine::abort(RequestId request) { impl_->scheduler.remove(request); }
bool Engine::busy() const { return impl_->scheduler.busy(); }

RequestId Engine::add(std::vector<Token> prompt, const SamplingParams& params) {
  const Request request{.prompt = std::move(prompt), .params = params};
  return add(std::span(&request, 1));
}

RequestId Engine::add(std::span<const Request> requests) {
  const CheckedRequests checked = checked_requests(requests, info());
  impl_->scheduler.add(impl_->next_id, checked);
  return std::exchange(impl_->next_id, impl_->next_id + count_completions(checked));
}

void Engine::allow(RequestId request, std::span<const std::uint32_t> mask) {
  impl_->scheduler.allow(request, checked_mask(mask, info()));
}

std::vector<Output> Engine::step() {
  // After a failure, the cache no longer holds what the scheduler believes it does.
  if (impl_->failure) std::rethrow_exception(impl_->failure);
  try {
    return impl_->scheduler.step();
  } catch (...) {
    impl_->failure = std::current_exception();
    throw;
  }
}

std::vector<Output> Engine::generate(const std::vector<std::vector<Token>>& prompts, const SamplingParams& params) {
  if (busy()) throw InvalidArgument("generate needs an idle engine; finish or abort the requests that were added");
  if (params.constrained) throw InvalidArgument("generate has no masks for a constrained request; use allow and step");
  std::vector<Request> requests;
  std::vector<Output> outputs;
  for (const auto& prompt : prompts) {
    outputs.push_back({.request = impl_->next_id + std::ssize(requests)});
    requests.push_back({.prompt = prompt, .params = params});
  }
  add(requests);
  try {
    while (busy()) {
      for (Output& news : step()) {
        Output& whole = outputs[news.request - outputs.front().request];
        extend(whole, std::move(news));
      }
    }
  } catch (...) {
    for (const Output& output : outputs) abort(output.request);
    throw;
  }
  return outputs;
}

}  // namespace halfweight
