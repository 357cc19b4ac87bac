#include "engine/loading.h"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <utility>

#include "engine/sizing.h"
#include "engine/validation.h"
#include "halfweight/engine_loop.h"
#include "model/model.h"

namespace halfweight {
namespace {

/// In simulations, looking further ahead left the cache emptier, which cost as much as the preemptions that it saved.
constexpr int kForecastSteps = 512;

/// Counts the weights that a step multiplies by: all but the embedding tables.
std::int64_t multiplied_weights(const Plan& plan) {
  std::int64_t weights = 0;
  for (const PlannedMatrix& matrix : plan.matrices) weights += matrix.is_table() ? 0 : matrix.weights();
  return weights;
}

/// Reading a mixture's experts takes most of a step whatever its size, so a smaller step saves little there.
bool has_experts(const Plan& plan) { return std::ranges::any_of(plan.matrices, &PlannedMatrix::holds_experts); }

/// The cost of attending to one earlier token, as a share of a prompt token's GEMMs. The GEMMs take one multiplication
/// for each weight before the head, and attention takes two for each channel. A layer with a window counts for the
/// share of the context that it sees.
double attention_cost(const Plan& plan, int context) {
  double layers = 0;
  for (const auto& [attention, mlp] : plan.blocks)
    layers += attention.window == 0 ? 1 : std::min(1.0, static_cast<double>(attention.window) / context);
  const std::int64_t weights = plan.active_weights() - plan.matrices[plan.head->matrix].weights();
  return 2 * layers * plan.heads * plan.head_dim / static_cast<double>(weights);
}

/// On top of the usual limit, the slowest GPU must have time for the largest step. The overall limit also leaves the
/// driver time to compile kernels at their first use, as it does for cards that are newer than the build.
StallLimits gpu_stall_limits(const Plan& plan, const BackendOptions& bounds) {
  constexpr double kFewestMultiplicationsPerSecond = 1e12;
  constexpr std::chrono::minutes kLongestCompilation(10);
  const double multiplications = static_cast<double>(plan.active_weights()) * bounds.max_tokens *
                                 (1 + (bounds.max_positions * attention_cost(plan, bounds.max_positions)));
  const Clock::duration waiting =
      StallLimits{}.waiting + std::chrono::seconds(static_cast<int>(multiplications / kFewestMultiplicationsPerSecond));
  return {.waiting = waiting, .overall = waiting + kLongestCompilation};
}

std::string overflow_message(DType dtype) {
  return text("the model's logits are not finite: ",
              dtype == DType::kFloat16 ? "an activation overflowed float16; use --dtype bfloat16"
                                       : "an activation overflowed; check the checkpoint's weights and config");
}

}  // namespace

LoadedModel load_model(const ModelSource& source, EngineOptions options, int token_count, const Progress& progress,
                       const std::function<decltype(make_backend)>& make, bool frees_windows) {
  check_options(options, token_count);
  std::vector<std::string> notices = device_notices(options.device);
  options.device = resolve_device(options.device);
  options = for_throughput(options, gpu_memory_of(options.device));
  const Model model = open_model(source, options);
  const CacheGroups groups = cache_groups(model.plan, frees_windows);
  const CachePolicy policy = CachePolicy::of(groups, step_tokens(options));
  BackendOptions bounds = backend_options(options, model.max_positions, model.plan.vocab_size, token_count, policy);
  std::unique_ptr<Backend> backend = make(options.device, model.plan, *model.tensors, bounds, progress);

  const Footprint footprint = backend->footprint();
  const int pages = cache_pages(options, bounds, footprint.page_bytes, backend->free_bytes(), policy);
  backend->allocate_cache(pages);
  bounds.max_positions = policy.longest_text(pages, bounds.max_positions);

  std::ranges::copy(model.notices, std::back_inserter(notices));
  std::ranges::copy(backend->notices(), std::back_inserter(notices));
  EngineInfo info{.device = options.device,
                  .device_name = backend->device_name(),
                  .dtype = model.plan.dtype,
                  .vocab_size = model.plan.vocab_size,
                  .token_count = bounds.token_count,
                  .max_model_len = bounds.max_positions,
                  .max_num_seqs = bounds.max_slots,
                  .max_num_batched_tokens = bounds.max_tokens,
                  .kv_cache_tokens = std::int64_t{pages / groups.count()} * kPageTokens,
                  .kv_bytes_per_token = footprint.page_bytes / groups.layers * std::ssize(groups.places) / kPageTokens,
                  .weight_bytes = footprint.weight_bytes,
                  .step_weight_bytes = footprint.step_weight_bytes,
                  .dense_step_weight_bytes = multiplied_weights(model.plan) * std::int64_t{sizeof(Half)},
                  .eos_token_ids = model.eos_token_ids,
                  .notices = std::move(notices)};
  if (options.max_model_len == 0 && info.max_model_len < model.max_positions) {
    info.notices.push_back(text("the context is capped at ", info.max_model_len, " of the model's ",
                                model.max_positions, " tokens to fit the KV cache; raise --kv-cache-tokens for more"));
  }
  return {.info = std::move(info),
          .backend = std::move(backend),
          .scheduling = {.backend = bounds,
                         .pages = pages,
                         .cache = policy,
                         .prefix_caching = options.enable_prefix_caching,
                         .mixed_tokens = options.max_mixed_tokens,
                         .attention_cost = attention_cost(model.plan, bounds.max_positions),
                         .token_multiple = defaults_of(options.device).token_multiple,
                         .rests_excess = options.max_mixed_tokens == 0 && !has_experts(model.plan),
                         .forecast_steps = kForecastSteps,
                         .draft_tokens = options.num_speculative_tokens,
                         .overflow_message = overflow_message(model.plan.dtype)},
          .stall_limits = options.device == Device::kCuda ? gpu_stall_limits(model.plan, bounds) : StallLimits{}};
}

// This is defined here so that engine_loop.cpp links without a real model or device, as its tests need.
EngineLoop::EngineLoop(const ModelSource& source, const EngineOptions& options, int token_count,
                       const Progress& progress)
    : EngineLoop(load_model(source, for_serving(options, resolve_device(options.device)), token_count, progress)) {}

}  // namespace halfweight
