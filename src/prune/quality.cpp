#include <algorithm>
#include <new>

#include "backend/backend.h"
#include "halfweight/eval.h"
#include "halfweight/prune.h"
#include "prune/calibration_size.h"
#include "prune/self_calibration.h"

namespace halfweight {
namespace {

// At 50%, the papers' best methods raise the perplexity of models of 7B weights and more by less than this factor.
constexpr double kBadlyHurt = 2;

Progress renamed(const Progress& progress, std::string_view stage) {
  return [&progress, stage](std::string_view /*stage*/, std::int64_t done, std::int64_t total) {
    if (progress) progress(stage, done, total);
  };
}

PruneQuality measure(const std::filesystem::path& model, const std::filesystem::path& output,
                     const PruneOptions& options, const Progress& progress) {
  const Device device = resolve_device(options.device);
  const Model source = open_model(model, options.dtype);
  const HeldOutSize size = held_out_size(source, device);
  Windows windows = options.held_out;
  int longest = size.window;
  for (const std::vector<Token>& window : windows) longest = std::max(longest, static_cast<int>(window.size()));
  const EngineOptions engine_options{.device = device,
                                     .dtype = options.dtype,
                                     .max_model_len = std::min(longest + 1, source.max_positions),
                                     .max_num_seqs = size.samples};

  // One model is loaded at a time.
  const EvalReport before = [&] {
    Engine engine(model, engine_options, options.token_count, renamed(progress, "Loading the source"));
    if (windows.empty()) {
      PruneOptions other_seed = options;
      other_seed.seed = ~options.seed;
      windows = write_windows(engine, source, other_seed, size.samples, size.window,
                              renamed(progress, "Writing held-out text"));
    }
    return evaluate(engine, windows, renamed(progress, "Scoring the source"));
  }();
  Engine engine(output, engine_options, options.token_count, renamed(progress, "Loading the output"));
  const EvalReport after = evaluate(engine, windows, renamed(progress, "Scoring the output"));
  return {.perplexity_before = before.perplexity,
          .perplexity_after = after.perplexity,
          .held_out_tokens = before.tokens,
          .badly_hurt = after.perplexity > kBadlyHurt * before.perplexity};
}

}  // namespace

PruneQuality measure_pruning(const std::filesystem::path& model, const std::filesystem::path& output,
                             const PruneOptions& options, const Progress& progress) {
  try {
    return measure(model, output, options, progress);
  } catch (const Error& error) {
    // The remedy is left off, since it names the engine's options and not those of pruning.
    return {.not_measured = std::string(error.cause())};
  } catch (const std::bad_alloc&) {
    return {.not_measured = "there is not enough memory to load the whole model"};
  }
}

}  // namespace halfweight
