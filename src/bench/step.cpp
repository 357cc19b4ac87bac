#include <algorithm>
#include <numeric>
#include <random>

#include "base/clock.h"
#include "base/portable.h"
#include "bench/profile.h"
#include "bench/profiled_model.h"
#include "engine/validation.h"
#include "halfweight/step_bench.h"
#include "model/model.h"

namespace halfweight {
namespace {

constexpr int kMostRequests = 4096;
constexpr int kMostStepTokens = 1 << 16;
constexpr int kLongestContext = 1 << 24;
constexpr int kLongestSeconds = 3600;
/// Enough to capture a graph for each of the steps in flight.
constexpr int kWarmUpSteps = 2;
constexpr int kProfiledSteps = 4;

int pages_of(const StepPart& part) { return ceil_div(part.cached + part.tokens, kPageTokens); }

template <typename Count>
std::int64_t total(const std::vector<StepPart>& parts, const Count& of_request) {
  std::int64_t sum = 0;
  for (const StepPart& part : parts) sum += std::int64_t{part.requests} * std::invoke(of_request, part);
  return sum;
}

std::int64_t count_requests(const std::vector<StepPart>& parts) {
  return total(parts, [](const StepPart&) { return 1; });
}

void check_workload(const StepWorkload& workload) {
  if (workload.steps.empty()) throw InvalidArgument("no step is given; give at least one");
  require(workload.seconds >= 0 && workload.seconds <= kLongestSeconds, "seconds", workload.seconds, "from 0 to ",
          kLongestSeconds);
  const auto check = [](std::string_view name, std::int64_t value, int least, int most) {
    require(value >= least && value <= most, name, value, "from ", least, " to ", most);
  };
  for (const std::vector<StepPart>& parts : workload.steps) {
    for (const StepPart& part : parts) {
      check("the number of requests", part.requests, 1, kMostRequests);
      check("the number of a request's tokens", part.tokens, 1, kMostStepTokens);
      check("the number of cached tokens", part.cached, 0, kLongestContext);
    }
    check("the number of a step's requests", count_requests(parts), 1, kMostRequests);
    check("the number of a step's tokens", total(parts, &StepPart::tokens), 1, kMostStepTokens);
  }
}

void raise_limits(EngineOptions& options, const std::vector<StepPart>& parts) {
  const auto raise = []<typename T>(T& limit, std::int64_t least) { limit = std::max(limit, static_cast<T>(least)); };
  raise(options.max_num_seqs, count_requests(parts));
  raise(options.max_num_batched_tokens, std::max<std::int64_t>(total(parts, &StepPart::tokens), options.max_num_seqs));
  raise(options.kv_cache_tokens, total(parts, pages_of) * kPageTokens);
  for (const StepPart& part : parts) raise(options.max_model_len, part.cached + part.tokens);
  raise(options.kv_cache_tokens, options.max_model_len);
}

/// A step of random tokens. Each request has pages of its own, and draws a token greedily.
class RandomStep : Immovable {
 public:
  RandomStep(std::vector<StepPart> parts, int vocab_size) : pages_(total(parts, pages_of)) {
    std::iota(pages_.begin(), pages_.end(), 0);
    std::ranges::stable_partition(parts, [](const StepPart& part) { return part.tokens == 1; });
    std::mt19937 random(0);
    std::uniform_int_distribution<Token> any_token(0, vocab_size - 1);
    std::span<const int> unused = pages_;
    for (const StepPart& part : parts) {
      for (int i = 0; i < part.requests; ++i) {
        const auto slot = static_cast<int>(step_.segments.size());
        step_.segments.push_back({slot, part.cached, part.tokens, unused.first(pages_of(part))});
        unused = unused.subspan(pages_of(part));
        std::generate_n(std::back_inserter(step_.tokens), part.tokens, [&] { return any_token(random); });
        step_.samples.push_back(
            {.row = static_cast<int>(step_.tokens.size()) - 1, .slot = slot, .position = part.cached + part.tokens});
      }
    }
  }

  [[nodiscard]] const Step& get() const { return step_; }

 private:
  std::vector<int> pages_;
  Step step_;
};

/// Submits the step for as long as `goes_on(submitted)` holds, as far ahead as an engine would. Returns how often.
int repeat(
    Backend& backend, const Step& step, const std::function<bool(int)>& goes_on,
    const std::function<void()>& on_collected = [] {}) {
  int submitted = 0;
  for (int collected = 0;; ++collected) {
    for (; submitted - collected < backend.pipeline_depth() && goes_on(submitted); ++submitted) backend.submit(step);
    if (collected == submitted) return submitted;
    backend.collect();
    on_collected();
  }
}

}  // namespace

StepBench::StepBench(const ModelSource& source, EngineOptions options, StepWorkload workload, const Progress& progress,
                     const Techniques& techniques)
    : workload_(std::move(workload)) {
  check_workload(workload_);
  for (const std::vector<StepPart>& parts : workload_.steps) raise_limits(options, parts);
  const int context = open_model(source, options).max_positions;
  for (const std::vector<StepPart>& parts : workload_.steps) {
    for (const StepPart& part : parts) {
      const int length = part.cached + part.tokens;
      require(length <= context, "a request's length", length, "at most the model's context, ", context);
    }
  }
  model_ = std::make_unique<ProfiledModel>(source, options, progress, techniques, /*frees_windows=*/false);
  // One short prompt gives the cache realistic values.
  const EngineInfo& info = model_->loaded.info;
  const StepPart prompt{.tokens = std::min({info.max_model_len, info.max_num_batched_tokens, 4 * kPageTokens})};
  model_->backend->submit(RandomStep({prompt}, info.vocab_size).get());
  model_->backend->collect();
  model_->backend->repeat_pages(pages_of(prompt));
}

StepBench::~StepBench() = default;

StepReport StepBench::run(const Progress& progress) {
  StepReport report{.engine = model_->loaded.info, .bytes_per_second = model_->bytes_per_second};
  for (const std::vector<StepPart>& parts : workload_.steps) {
    if (progress) progress("Timing", std::ssize(report.steps), std::ssize(workload_.steps));
    report.steps.push_back(measure(parts));
  }
  if (progress) progress("Timing", std::ssize(report.steps), std::ssize(workload_.steps));
  return report;
}

StepReport::Timing StepBench::measure(const std::vector<StepPart>& parts) {
  const EngineInfo& info = model_->loaded.info;
  const RandomStep made(parts, info.vocab_size);
  const Step& step = made.get();
  const Footprint footprint = model_->backend->footprint();
  StepWork work{.matrix_bytes = footprint.matrix_bytes,
                .bytes_per_second = model_->bytes_per_second,
                .tokens = static_cast<int>(step.tokens.size()),
                .samples = static_cast<int>(step.samples.size())};
  for (const Segment& segment : step.segments) work.add_attention(model_->plan, info, segment.position, segment.count);

  // The clock runs from the end of the warm-up's last step, with the next one already queued.
  model_->backend->set_profiling(false);
  int repeats = -kWarmUpSteps;
  auto start = Clock::now();
  repeat(
      *model_->backend, step,
      [&](int submitted) { return submitted < kWarmUpSteps + 2 || seconds_since(start) < workload_.seconds; },
      [&] {
        if (++repeats == 0) start = Clock::now();
      });
  StepReport::Timing timing{
      .tokens = work.tokens,
      .repeats = repeats,
      .microseconds = 1e6 * seconds_since(start) / repeats,
      .floor_microseconds = 1e6 * (count_weight_reads(model_->plan, footprint, work.tokens).packed + work.cache_bytes) /
                            model_->bytes_per_second,
      .operations = count_operations(model_->plan, work)};
  if (!workload_.profile) return timing;

  model_->backend->set_profiling(true);
  std::vector<std::vector<PhaseMark>> marks;
  repeat(
      *model_->backend, step, [](int submitted) { return submitted < kWarmUpSteps + kProfiledSteps; },
      [&] { marks.push_back(model_->backend->marks()); });
  timing.phases = summarize_phases(std::span(marks).subspan(kWarmUpSteps), model_->plan, work);
  return timing;
}

}  // namespace halfweight
