#include <algorithm>
#include <new>

#include "backend/devices.h"
#include "compress/calibration_size.h"
#include "compress/self_calibration.h"
#include "halfweight/eval.h"
#include "halfweight/prune.h"

namespace halfweight {
namespace {

// The held-out text must differ from the calibration, so this is a seed that no user would choose.
constexpr std::uint64_t kHeldOutSeed = ~std::uint64_t{0};

Windows write_held_out(const std::filesystem::path& model, CalibrationOptions options, const Progress& progress) {
  const Model source = open_model(model, options.dtype);
  const HeldOutSize size = held_out_size(source, resolve_device(options.device));
  Engine engine(
      model,
      {.device = options.device, .dtype = options.dtype, .max_model_len = size.window, .max_num_seqs = size.samples},
      options.token_count, progress);
  options.seed = kHeldOutSeed;
  return write_windows(engine, source, options, size.samples, size.window,
                       [&](std::string_view /*stage*/, std::int64_t done, std::int64_t total) {
                         if (progress) progress("Writing held-out text", done, total);
                       });
}

PruneQuality measure(const std::filesystem::path& model, const std::filesystem::path& output,
                     const PruneOptions& options, const Progress& progress) {
  std::vector<Passage> passages;
  int longest = 0;
  for (std::vector<Token>& window : options.held_out.empty()
                                        ? write_held_out(model, options.calibration_options(), progress)
                                        : Windows(options.held_out)) {
    longest = std::max(longest, static_cast<int>(window.size()));
    passages.push_back({.tokens = std::move(window), .first_scored = 1});
  }
  const Comparison comparison =
      compare(output, model, text_of(std::move(passages)), {.window = longest, .source_dtype = options.dtype},
              {.device = options.device, .dtype = options.dtype}, progress);
  return {.perplexity_before = comparison.source_perplexity,
          .perplexity_after = comparison.perplexity,
          .held_out_tokens = comparison.tokens,
          .badly_hurt = comparison.verdict == Verdict::kBadlyHurt,
          .comparison = comparison};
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
