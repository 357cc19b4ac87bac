#include <algorithm>
#include <random>

#include "backend/timing.h"
#include "base/clock.h"
#include "base/portable.h"
#include "bench/batches.h"
#include "bench/profile.h"
#include "bench/profiled_model.h"
#include "engine/sizing.h"
#include "engine/validation.h"
#include "halfweight/bench.h"
#include "model/model.h"

namespace halfweight {
namespace {

constexpr int kLargestBatch = 4096;
constexpr int kLongestText = 1 << 24;
/// The warm-up decodes for long enough to capture the step's graph and replay it.
constexpr int kWarmUpTokens = 4;

struct DecodeTiming {
  double first_token_seconds = 0;
  int steps = 0;
  double seconds = 0;
  /// The requests' lengths, summed over the timed steps.
  std::int64_t summed_lengths = 0;
  /// The phase marks of each timed step, if the run was profiled.
  std::vector<std::vector<PhaseMark>> marks;
};

/// Adds a batch of random prompts, and returns the first of their consecutive ids. A prompt depends only on its place
/// in the batch, and a longer one continues a shorter one.
RequestId add_random_prompts(Engine& engine, int batch, int prompt_tokens, SamplingParams params) {
  // The requests have no length of their own: the first ones decode while the prompts of the last are processed.
  params.max_tokens.reset();
  params.ignore_eos = true;
  std::uniform_int_distribution<Token> any_token(0, engine.info().vocab_size - 1);
  std::vector<Token> prompt(prompt_tokens);
  RequestId last = 0;
  for (int i = 0; i < batch; ++i) {
    std::mt19937 random(i);
    std::ranges::generate(prompt, [&] { return any_token(random); });
    params.seed = i;
    last = engine.add(prompt, params);
  }
  return last + 1 - batch;
}

/// Times one batch, until its last request has `new_tokens` or its first fills the context. The engine must be idle,
/// and is left idle, even if the batch is refused. `profiled` is the engine's back end, or null for a run without
/// marks.
DecodeTiming time_run(Engine& engine, const ProfilingBackend* profiled, int batch, int prompt_tokens, int new_tokens,
                      const SamplingParams& params) {
  const std::int64_t earlier_preemptions = engine.metrics().preemptions;
  const RequestId first = add_random_prompts(engine, batch, prompt_tokens, params);
  std::vector<int> lengths(batch, prompt_tokens);
  bool ended = false;
  const auto stop = [&] {
    for (int i = 0; i < batch; ++i) engine.abort(first + i);
    engine.step();  // Waits for the step that was submitted ahead.
  };
  const auto step = [&] {
    std::vector<Output> outputs = engine.step();
    for (const Output& output : outputs) {
      if (output.finish_reason == FinishReason::kError) {
        stop();
        throw Error(output.error);
      }
      ended = ended || output.finish_reason != FinishReason::kNone;
      ++lengths[output.request - first];
    }
    return outputs;
  };
  const auto refuse = [&] {
    stop();
    throw InvalidArgument(text("a batch of ", batch, " cannot decode together in a context of ",
                               engine.info().max_model_len, " tokens and a KV cache of ", engine.info().kv_cache_tokens,
                               "; use a smaller batch or shorter prompts"));
  };

  DecodeTiming timing;
  auto start = Clock::now();
  for (int started = 0; started < batch;) {
    for (const Output& output : step()) {
      if (lengths[output.request - first] != prompt_tokens + 1) continue;
      ++started;
      timing.first_token_seconds += seconds_since(start) / batch;
    }
    if (ended || engine.metrics().preemptions > earlier_preemptions) refuse();
  }
  for (start = Clock::now(); timing.steps < new_tokens - 1 && !ended; ++timing.steps) {
    for (const int length : lengths) timing.summed_lengths += length;
    if (std::ssize(step()) != batch) refuse();
    if (profiled != nullptr) timing.marks.push_back(profiled->marks());
  }
  timing.seconds = seconds_since(start);
  stop();
  return timing;
}

/// The work of an average step.
StepWork work_of(int batch, const DecodeTiming& timing, const Plan& plan, const Footprint& footprint,
                 const DecodeReport& loaded) {
  StepWork work{.matrix_bytes = footprint.matrix_bytes,
                .bytes_per_second = loaded.bytes_per_second,
                .tokens = batch,
                .samples = batch};
  const double length = static_cast<double>(timing.summed_lengths) / timing.steps / batch;
  for (int i = 0; i < batch; ++i) work.add_attention(plan, loaded.engine, length - 1, 1);
  return work;
}

DecodeReport::Batch summarize(const DecodeTiming& timing, const StepWork& work, const WeightReads& reads) {
  const int batch = work.tokens;
  const auto floor = [&](double weight_bytes) {
    return batch * work.bytes_per_second / (weight_bytes + work.cache_bytes);
  };
  const double step_seconds = timing.seconds / timing.steps;
  return {.batch = batch,
          .steps = timing.steps,
          .step_microseconds = step_seconds * 1e6,
          .tokens_per_second = batch / step_seconds,
          .floor_tokens_per_second = floor(reads.packed),
          .baseline_tokens_per_second = floor(reads.dense),
          .first_token_seconds = timing.first_token_seconds};
}

SamplingParams sampling_of(const DecodeWorkload& workload) {
  return {
      .temperature = workload.top_p ? 1.0F : 0.0F, .top_p = workload.top_p.value_or(1), .logprobs = workload.logprobs};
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

void check_workload(const DecodeWorkload& workload) {
  check_batches(workload.batches, kLargestBatch);
  require(workload.prompt_tokens >= 1 && workload.prompt_tokens <= kLongestText, "prompt_tokens",
          workload.prompt_tokens, "from 1 to ", kLongestText);
  require(workload.new_tokens >= 2 && workload.new_tokens <= kLongestText, "new_tokens", workload.new_tokens,
          "from 2 to ", kLongestText);
}

}  // namespace

DecodeBench::DecodeBench(const ModelSource& source, const EngineOptions& options, const Progress& progress,
                         Techniques techniques)
    : loaded_{.baseline = "the memory floor of any dense 16-bit engine"} {
  require(options.num_speculative_tokens == 0, "num_speculative_tokens", options.num_speculative_tokens,
          "0 here, since random prompts say nothing about drafts; use benchmarks/speculation.py");
  model_ = std::make_unique<ProfiledModel>(source, options, progress, techniques, /*frees_windows=*/true);
  // All of a batch must run in every step, however long its requests could go on: they are stopped from outside.
  model_->loaded.scheduling.rests_excess = false;
  model_->loaded.scheduling.forecast_steps = 0;
  engine_ = std::make_unique<Engine>(std::move(model_->loaded));
  loaded_.bytes_per_second = model_->bytes_per_second;
  loaded_.load_seconds = model_->load_seconds;
  loaded_.engine = engine_->info();
}

DecodeBench::DecodeBench(DecodeBench&&) noexcept = default;
DecodeBench& DecodeBench::operator=(DecodeBench&&) noexcept = default;
DecodeBench::~DecodeBench() = default;

DecodeReport DecodeBench::run(const DecodeWorkload& workload, const Progress& progress) {
  check_workload(workload);
  check_fit(std::ranges::max(workload.batches), workload, loaded_.engine);
  checked_request({.prompt = {0}, .params = sampling_of(workload)}, loaded_.engine);

  DecodeReport report = loaded_;
  for (const int batch : workload.batches) {
    if (progress) progress("Timing", std::ssize(report.batches), std::ssize(workload.batches));
    report.batches.push_back(measure(batch, workload));
  }
  if (progress) progress("Timing", std::ssize(report.batches), std::ssize(workload.batches));
  report.stats = engine_->stats();
  if (report.engine.device == Device::kCuda) report.peak_gpu_bytes = gpu::peak_bytes();
  return report;
}

DecodeReport::Batch DecodeBench::measure(int batch, const DecodeWorkload& workload) {
  const auto time = [&](int most_tokens, const SamplingParams& params, bool profiled = false) {
    model_->backend->set_profiling(profiled);
    return time_run(*engine_, profiled ? model_->backend : nullptr, batch, workload.prompt_tokens,
                    std::min(most_tokens, workload.new_tokens), params);
  };
  const Plan& plan = model_->plan;
  const Footprint footprint = model_->backend->footprint();
  const SamplingParams greedy = sampling_of({});
  time(kWarmUpTokens, greedy);
  const DecodeTiming timing = time(workload.new_tokens, greedy);
  DecodeReport::Batch result =
      summarize(timing, work_of(batch, timing, plan, footprint, loaded_), count_weight_reads(plan, footprint, batch));
  if (workload.top_p || workload.logprobs) {
    const DecodeTiming sampled = time(workload.new_tokens, sampling_of(workload));
    result.sampled_step_microseconds = 1e6 * sampled.seconds / sampled.steps;
  }
  if (workload.profile) {
    const DecodeTiming profiled = time(workload.new_tokens, sampling_of(workload), true);
    result.phases = summarize_phases(profiled.marks, plan, work_of(batch, profiled, plan, footprint, loaded_));
  }
  return result;
}

DecodeReport bench_decode(const ModelSource& source, const DecodeWorkload& workload, const EngineOptions& options,
                          const Progress& progress, const Techniques& techniques) {
  check_workload(workload);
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
  return DecodeBench(source, settled, progress, techniques).run(workload, progress);
}

}  // namespace halfweight
