#include <algorithm>
#include <random>

#include "backend/backend.h"
#include "backend/gpu/gpu.h"
#include "backend/linear_timing.h"
#include "base/clock.h"
#include "base/portable.h"
#include "bench/batches.h"
#include "engine/sizing.h"
#include "halfweight/bench.h"
#include "model/model.h"

namespace halfweight {
namespace {

constexpr int kLargestBatch = 4096;
constexpr int kLongestText = 1 << 24;
/// The warm-up decodes for long enough to capture the step's graph and replay it.
constexpr int kWarmUpTokens = 4;

struct Timing {
  int batch = 0;
  double first_token_seconds = 0;
  int steps = 0;
  double seconds = 0;
  /// Summed over the timed steps.
  std::int64_t cache_tokens_read = 0;
};

/// One batch of requests with random prompts, on an idle engine.
class Run {
 public:
  Run(Engine& engine, int batch, int prompt_tokens, std::mt19937& random)
      : engine_(&engine), prompt_tokens_(prompt_tokens), lengths_(batch, prompt_tokens), timing_{.batch = batch} {
    // The requests have no length of their own: the first ones decode while the prompts of the last are processed.
    const SamplingParams params{.max_tokens = std::nullopt, .temperature = 0, .ignore_eos = true};
    std::uniform_int_distribution<Token> any_token(0, engine.info().vocab_size - 1);
    std::vector<Token> prompt(prompt_tokens);
    for (int i = 0; i < batch; ++i) {
      std::ranges::generate(prompt, [&] { return any_token(random); });
      requests_.push_back(engine.add(prompt, params));
    }
  }

  /// Ends when the last request has `new_tokens`, or the first fills the context. Leaves the engine idle.
  Timing measure(int new_tokens) {
    prefill();
    decode(new_tokens - 1);
    for (const RequestId request : requests_) engine_->abort(request);
    engine_->step();  // Waits for the step that was submitted ahead.
    return timing_;
  }

 private:
  void prefill() {
    const auto start = Clock::now();
    for (int started = 0; started < timing_.batch;) {
      for (const Output& output : step()) {
        if (length_of(output) != prompt_tokens_ + 1) continue;
        ++started;
        timing_.first_token_seconds += seconds_since(start) / timing_.batch;
      }
      if (ended_) refuse();
    }
  }

  void decode(int steps) {
    const auto start = Clock::now();
    for (; timing_.steps < steps && !ended_; ++timing_.steps) {
      for (const int length : lengths_) timing_.cache_tokens_read += length;
      if (step().size() != requests_.size()) refuse();
    }
    timing_.seconds = seconds_since(start);
  }

  int& length_of(const Output& output) {
    return lengths_[std::ranges::lower_bound(requests_, output.request) - requests_.begin()];
  }

  std::vector<Output> step() {
    std::vector<Output> outputs = engine_->step();
    for (const Output& output : outputs) {
      if (output.finish_reason == FinishReason::kError) throw Error(output.error);
      ended_ = ended_ || output.finish_reason != FinishReason::kNone;
      ++length_of(output);
    }
    return outputs;
  }

  [[noreturn]] void refuse() const {
    throw InvalidArgument(text("a batch of ", timing_.batch, " cannot decode together in a context of ",
                               engine_->info().max_model_len, " tokens and a KV cache of ",
                               engine_->info().kv_cache_tokens, "; use a smaller batch or shorter prompts"));
  }

  Engine* engine_;
  int prompt_tokens_;
  std::vector<RequestId> requests_;
  std::vector<int> lengths_;
  bool ended_ = false;
  Timing timing_;
};

DecodeReport::Batch summarize(const Timing& timing, const EngineInfo& info, double bytes_per_second) {
  const double cache_bytes = static_cast<double>(timing.cache_tokens_read * info.kv_bytes_per_token) / timing.steps;
  const auto floor = [&](std::int64_t weight_bytes) {
    return timing.batch * bytes_per_second / (static_cast<double>(weight_bytes) + cache_bytes);
  };
  const double step_seconds = timing.seconds / timing.steps;
  return {.batch = timing.batch,
          .steps = timing.steps,
          .step_microseconds = step_seconds * 1e6,
          .tokens_per_second = timing.batch / step_seconds,
          .floor_tokens_per_second = floor(info.step_weight_bytes),
          .baseline_tokens_per_second = floor(info.dense_step_weight_bytes),
          .first_token_seconds = timing.first_token_seconds};
}

/// The most cache that a batch can need: the first requests grow during the steps that the prompts take.
std::int64_t cache_tokens_for(int batch, const DecodeWorkload& workload, int tokens_in_step) {
  const std::int64_t room = std::max(1, tokens_in_step - batch);
  const std::int64_t prompt_steps = ceil_div(std::int64_t{batch} * workload.prompt_tokens, room);
  const std::int64_t length = workload.prompt_tokens + prompt_steps + workload.new_tokens;
  return batch * (round_up<std::int64_t>(length, kPageTokens) + kPageTokens);
}

void check_fit(int batch, const DecodeWorkload& workload, const EngineInfo& info) {
  const int length = workload.prompt_tokens + workload.new_tokens;
  require(length <= info.max_model_len, "the prompt plus the new tokens", length, "at most the context, ",
          info.max_model_len);
  require(batch <= info.max_num_seqs, "a batch size", batch, "at most the tokens in a step, ", info.max_num_seqs);
  if (std::int64_t{batch} * length > info.kv_cache_tokens) {
    throw InvalidArgument(text("a batch of ", batch, " needs a KV cache of ", std::int64_t{batch} * length,
                               " tokens, but it holds ", info.kv_cache_tokens,
                               "; use a smaller batch or raise --kv-cache-tokens"));
  }
}

}  // namespace

DecodeReport bench_decode(const ModelSource& source, const DecodeWorkload& workload, const EngineOptions& options,
                          const Progress& progress) {
  check_batches(workload.batches, kLargestBatch);
  require(workload.prompt_tokens >= 1 && workload.prompt_tokens <= kLongestText, "prompt_tokens",
          workload.prompt_tokens, "from 1 to ", kLongestText);
  require(workload.new_tokens >= 2 && workload.new_tokens <= kLongestText, "new_tokens", workload.new_tokens,
          "from 2 to ", kLongestText);
  require(options.num_speculative_tokens == 0, "num_speculative_tokens", options.num_speculative_tokens,
          "0 here, since random prompts say nothing about drafts; use benchmarks/speculation.py");

  const int largest = std::ranges::max(workload.batches);
  EngineOptions settled = options;
  settled.device = resolve_device(options.device);
  settled.enable_prefix_caching = false;
  settled.max_num_seqs = std::max(options.max_num_seqs, largest);
  if (settled.device == Device::kCpu && options.kv_cache_tokens == 0) {
    settled.kv_cache_tokens =
        std::max<std::int64_t>(cache_tokens_for(largest, workload, step_tokens(settled)), options.max_model_len);
    if (options.max_model_len == 0) {  // Left to the engine, this cap would come with a notice.
      const int context = open_model(source, options.dtype).max_positions;
      settled.max_model_len = static_cast<int>(std::min<std::int64_t>(settled.kv_cache_tokens, context));
    }
  }

  // Before the engine: its cache leaves the probe no memory, and the driver is busy for a while after it is freed.
  DecodeReport report{.bytes_per_second = measure_bandwidth(settled.device),
                      .baseline = "the memory floor of any dense 16-bit engine"};
  const bool on_gpu = settled.device == Device::kCuda;
  if (on_gpu) gpu::reset_peak_bytes();
  const auto start = Clock::now();
  Engine engine(source, settled, 0, progress);
  report.load_seconds = seconds_since(start);
  report.engine = engine.info();
  check_fit(largest, workload, engine.info());

  std::mt19937 random(1);
  for (const int batch : workload.batches) {
    if (progress) progress("Timing", std::ssize(report.batches), std::ssize(workload.batches));
    Run(engine, batch, workload.prompt_tokens, random).measure(std::min(kWarmUpTokens, workload.new_tokens));
    const Timing timing = Run(engine, batch, workload.prompt_tokens, random).measure(workload.new_tokens);
    report.batches.push_back(summarize(timing, report.engine, report.bytes_per_second));
  }
  if (progress) progress("Timing", std::ssize(report.batches), std::ssize(workload.batches));
  report.stats = engine.stats();
  if (on_gpu) report.peak_gpu_bytes = gpu::peak_bytes();
  return report;
}

}  // namespace halfweight
