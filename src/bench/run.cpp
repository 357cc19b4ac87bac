#include "bench/run.h"

#include <algorithm>
#include <random>

#include "base/clock.h"
#include "base/text.h"

namespace halfweight {
namespace {

class Runner {
 public:
  Runner(Engine& engine, ProfilingBackend& backend, const DecodeRun& run)
      : engine_(&engine),
        backend_(&backend),
        run_(&run),
        lengths_(run.batch, run.prompt_tokens),
        preempted_(engine.metrics().preemptions) {
    backend.set_profiling(run.profiled);
    // The requests have no length of their own: the first ones decode while the prompts of the last are processed.
    SamplingParams params = run.params;
    params.max_tokens.reset();
    params.ignore_eos = true;
    std::uniform_int_distribution<Token> any_token(0, engine.info().vocab_size - 1);
    std::vector<Token> prompt(run.prompt_tokens);
    for (int i = 0; i < run.batch; ++i) {
      std::mt19937 random(i);
      std::ranges::generate(prompt, [&] { return any_token(random); });
      params.seed = i;
      requests_.push_back(engine.add(prompt, params));
    }
  }

  DecodeTiming measure() {
    prefill();
    decode();
    stop();
    return timing_;
  }

 private:
  void prefill() {
    const auto start = Clock::now();
    for (int started = 0; started < run_->batch;) {
      for (const Output& output : step()) {
        if (length_of(output) != run_->prompt_tokens + 1) continue;
        ++started;
        timing_.first_token_seconds += seconds_since(start) / run_->batch;
      }
      if (ended_ || engine_->metrics().preemptions > preempted_) refuse();
    }
  }

  void decode() {
    const auto start = Clock::now();
    for (; timing_.steps < run_->new_tokens - 1 && !ended_; ++timing_.steps) {
      for (const int length : lengths_) timing_.cache_tokens_read += length;
      if (step().size() != requests_.size()) refuse();
      if (run_->profiled) timing_.marks.push_back(backend_->marks());
    }
    timing_.seconds = seconds_since(start);
  }

  void stop() {
    for (const RequestId request : requests_) engine_->abort(request);
    engine_->step();  // Waits for the step that was submitted ahead.
  }

  int& length_of(const Output& output) {
    return lengths_[std::ranges::lower_bound(requests_, output.request) - requests_.begin()];
  }

  std::vector<Output> step() {
    std::vector<Output> outputs = engine_->step();
    for (const Output& output : outputs) {
      if (output.finish_reason == FinishReason::kError) {
        stop();
        throw Error(output.error);
      }
      ended_ = ended_ || output.finish_reason != FinishReason::kNone;
      ++length_of(output);
    }
    return outputs;
  }

  [[noreturn]] void refuse() {
    stop();
    throw InvalidArgument(text("a batch of ", run_->batch, " cannot decode together in a context of ",
                               engine_->info().max_model_len, " tokens and a KV cache of ",
                               engine_->info().kv_cache_tokens, "; use a smaller batch or shorter prompts"));
  }

  Engine* engine_;
  ProfilingBackend* backend_;
  const DecodeRun* run_;
  std::vector<RequestId> requests_;
  std::vector<int> lengths_;
  /// The engine's count of preemptions before this run.
  std::int64_t preempted_;
  bool ended_ = false;
  DecodeTiming timing_;
};

}  // namespace

DecodeTiming time_run(Engine& engine, ProfilingBackend& backend, const DecodeRun& run) {
  return Runner(engine, backend, run).measure();
}

}  // namespace halfweight
