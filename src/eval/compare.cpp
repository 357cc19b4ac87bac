// Compares a model with its source. Both score the same windows: side by side if they fit the device, or else in turns.
#include <algorithm>
#include <array>
#include <numbers>
#include <utility>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "engine/validation.h"
#include "eval/divergence_sums.h"
#include "eval/scoring_model.h"
#include "halfweight/eval.h"

namespace halfweight {
namespace eval {
namespace {

// The highest KL of each verdict but the last. On text that the source wrote, ln 2 is a doubled perplexity.
constexpr std::array kVerdictBounds = {0.02, 0.1, 0.3, std::numbers::ln2};

// A turn's logits take this share of the host's free memory, up to a size at which loading is a small part of a turn.
constexpr std::int64_t kTurnShare = 4;
constexpr std::int64_t kMostTurnBytes = std::int64_t{16} << 30U;

// One of the two models, and the options that it is loaded with.
struct Side {
  const ModelSource* source;
  EngineOptions options;
};

// The source's predictions for a window, copied out of a back end that is about to be unloaded.
struct HeldWindow {
  struct Step {
    std::vector<Prediction> positions;
    std::vector<float> logits;
  };
  Window window;
  std::vector<Step> steps;
};

class Comparer {
 public:
  Comparer(const Side& model, const Side& source, Windows& windows, const Progress& progress)
      : model_(model), source_(source), windows_(&windows), progress_(&progress) {}

  Comparison run(std::int64_t turn_bytes) {
    std::optional<Predictor> source = load(source_);
    report_.source_weight_bytes = source->info().weight_bytes;
    const std::vector<std::string> source_notices = source->info().notices;
    if (std::optional<Predictor> model = turn_bytes == 0 ? load_model_if_it_fits() : std::nullopt) {
      while (const std::optional<Window> window = windows_->take()) {
        score(*model, *window, [&](Chunk chunk) { return source->predict(*window, chunk); });
      }
    } else {
      run_in_turns(source, turn_bytes != 0 ? turn_bytes : std::min(free_memory() / kTurnShare, kMostTurnBytes));
      report_.notices.emplace_back("the two models took turns on the device, which is slower than loading both");
    }
    for (const std::string& notice : source_notices) {
      if (std::ranges::count(report_.notices, notice) == 0) report_.notices.push_back("for the source, " + notice);
    }
    windows_->add_notices(report_);
    return summarize();
  }

 private:
  Predictor load(const Side& side) {
    const auto start = Clock::now();
    Predictor predictor(*side.source, side.options, *progress_);
    loading_seconds_ += seconds_since(start);
    return predictor;
  }

  Predictor load_model() {
    Predictor model = load(model_);
    report_.device = model.info().device;
    report_.weight_bytes = model.info().weight_bytes;
    report_.notices = model.info().notices;
    return model;
  }

  std::optional<Predictor> load_model_if_it_fits() {
    try {
      return load_model();
    } catch (const OutOfMemory&) {
      return std::nullopt;
    }
  }

  void run_in_turns(std::optional<Predictor>& source, std::int64_t turn_bytes) {
    while (!windows_->empty()) {
      if (!source) source = load(source_);
      std::vector<HeldWindow> turn = hold(*source, turn_bytes);
      source.reset();
      Predictor model = load_model();
      for (HeldWindow& held : turn) {
        score(model, held.window, [step = held.steps.begin()](Chunk /*chunk*/) mutable {
          HeldWindow::Step& next = *step++;
          return Predictions{.positions = std::move(next.positions), .logits = next.logits};
        });
      }
    }
  }

  std::vector<HeldWindow> hold(Predictor& source, std::int64_t turn_bytes) {
    std::vector<HeldWindow> turn;
    for (std::int64_t bytes = 0; !windows_->empty() && (turn.empty() || bytes < turn_bytes);) {
      HeldWindow& held = turn.emplace_back(HeldWindow{.window = *windows_->take()});
      const auto size = std::int64_t{sizeof(float)} * held.window.scored() * source.info().vocab_size;
      require_memory(size, "the source's logits for one window", "lower --window");
      bytes += size;
      for (const Chunk chunk : source.chunks(held.window)) {
        Predictions predictions = source.predict(held.window, chunk);
        held.steps.push_back(
            {std::move(predictions.positions), {predictions.logits.begin(), predictions.logits.end()}});
        report_progress();
      }
    }
    return turn;
  }

  void score(Predictor& model, const Window& window, const std::function<Predictions(Chunk)>& source_predictions) {
    DivergenceSums& sums = sums_[window.kind];
    for (const Chunk chunk : model.chunks(window)) {
      const Predictions expected = source_predictions(chunk);
      sums.add(model.predict(window, chunk), expected);
      scored_ += std::ssize(expected.positions);
      report_progress();
    }
    count_window(window, report_);
  }

  void report_progress() const { report_scoring(*progress_, scored_, windows_->expected_tokens()); }

  Comparison summarize() {
    DivergenceSums all;
    for (const auto& [kind, sums] : sums_) {
      all.add(sums);
      report_.kinds[kind] = sums.means();
      report_.verdict = std::max(report_.verdict, verdict_of(report_.kinds[kind].kl));
    }
    const Divergence means = all.means();
    report_.kl = means.kl;
    report_.top1_agreement = means.top1_agreement;
    report_.perplexity = means.perplexity;
    report_.source_perplexity = means.source_perplexity;
    report_.seconds = seconds_since(start_) - loading_seconds_;
    return report_;
  }

  Side model_;
  Side source_;
  Windows* windows_;
  const Progress* progress_;
  Clock::time_point start_ = Clock::now();
  double loading_seconds_ = 0;
  std::int64_t scored_ = 0;
  std::map<std::string, DivergenceSums> sums_;
  Comparison report_;
};

}  // namespace
}  // namespace eval

Verdict verdict_of(double kl) {
  // The comparison is negated so that a NaN gets the worst verdict.
  return static_cast<Verdict>(
      std::ranges::count_if(eval::kVerdictBounds, [kl](double bound) { return !(kl <= bound); }));
}

Comparison compare(const ModelSource& model, const ModelSource& source, const EvalText& text,
                   const CompareOptions& options, const EngineOptions& engine_options, const Progress& progress) {
  require(options.turn_bytes >= 0, "turn_bytes", options.turn_bytes, "positive, or 0 to load both models if they fit");
  const Model opened = open_model(model, engine_options);
  const Model opened_source =
      open_model(source, EngineOptions{.dtype = options.source_dtype, .max_model_len = engine_options.max_model_len});
  if (opened.plan.vocab_size != opened_source.plan.vocab_size) {
    throw InvalidArgument(halfweight::text("the vocabularies differ: ", model.name.string(), " has ",
                                           opened.plan.vocab_size, " tokens and ", source.name.string(), " has ",
                                           opened_source.plan.vocab_size,
                                           "; compare a model with the one that it was made from"));
  }
  const int context = std::min(eval::context_of(opened, engine_options), opened_source.max_positions);
  eval::Windows windows(text, {.window = options.window, .max_windows = options.max_windows}, context);

  const EngineOptions one_window = eval::one_window_options(opened.plan, engine_options, windows.longest());
  const EngineOptions exact{.device = one_window.device,
                            .dtype = options.source_dtype,
                            .max_model_len = one_window.max_model_len,
                            .kv_cache_tokens = one_window.max_model_len,
                            .max_num_seqs = one_window.max_num_seqs,
                            .max_num_batched_tokens = one_window.max_num_batched_tokens,
                            .activations = Activations::kExact};
  return eval::Comparer({&model, one_window}, {&source, exact}, windows, progress).run(options.turn_bytes);
}

}  // namespace halfweight
