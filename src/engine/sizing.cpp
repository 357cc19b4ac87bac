#include "engine/sizing.h"

#include <algorithm>
#include <limits>

#include "base/portable.h"
#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

/// Keeps the index of a token in the cache within an int.
constexpr std::int64_t kMostPages = std::numeric_limits<int>::max() / kPageTokens;

/// `kv_cache_tokens` counts tokens that are held in every layer.
std::int64_t asked_pages(const EngineOptions& options, const CachePolicy& policy) {
  return std::min(ceil_div<std::int64_t>(options.kv_cache_tokens, kPageTokens) * policy.groups(), kMostPages);
}

int max_slots(const EngineOptions& options) {
  return options.max_num_seqs > 0 ? options.max_num_seqs : defaults_of(options.device).slots;
}

EngineOptions with_batch(EngineOptions options, int slots, int step_tokens) {
  if (options.max_num_seqs == 0) options.max_num_seqs = slots;
  if (options.max_num_batched_tokens == 0) options.max_num_batched_tokens = std::max(step_tokens, options.max_num_seqs);
  return options;
}

int max_positions(const EngineOptions& options, int model_positions, const CachePolicy& policy) {
  check_context(options, model_positions, policy);
  const int positions = options.max_model_len > 0 ? options.max_model_len : model_positions;
  return options.kv_cache_tokens == 0 ? positions : policy.longest_text(asked_pages(options, policy), positions);
}

}  // namespace

void check_context(const EngineOptions& options, int model_positions, const CachePolicy& policy) {
  if (options.max_model_len > model_positions) {
    throw InvalidArgument(text("max_model_len is ", options.max_model_len, ", but the model's context is ",
                               model_positions, " tokens; lower --max-model-len"));
  }
  if (options.kv_cache_tokens > 0 && policy.pages_for(options.max_model_len) > asked_pages(options, policy)) {
    throw InvalidArgument(text("max_model_len is ", options.max_model_len, ", but kv_cache_tokens is only ",
                               options.kv_cache_tokens, "; lower --max-model-len or raise --kv-cache-tokens"));
  }
}

int step_tokens(const EngineOptions& options) {
  if (options.max_num_batched_tokens > 0) return options.max_num_batched_tokens;
  return std::max(defaults_of(options.device).step_tokens, max_slots(options));
}

EngineOptions for_serving(EngineOptions options, Device device) {
  const DeviceDefaults defaults = defaults_of(device);
  if (options.max_mixed_tokens == 0) options.max_mixed_tokens = defaults.mixed_tokens;
  return with_batch(options, defaults.slots, defaults.step_tokens);
}

EngineOptions for_throughput(const EngineOptions& options, std::int64_t gpu_memory) {
  // On an H100, twice the slots, and each doubling of a step's tokens up to four times, give a few percent more tokens
  // a second. Their buffers take 2 to 3 GB, which a smaller card needs for its cache.
  constexpr std::int64_t kLargeGpu = 40'000'000'000;
  constexpr std::int64_t kHugeGpu = 75'000'000'000;
  if (gpu_memory < kLargeGpu) return options;
  const DeviceDefaults defaults = defaults_of(options.device);
  return with_batch(options, 2 * defaults.slots, (gpu_memory < kHugeGpu ? 2 : 4) * defaults.step_tokens);
}

BackendOptions backend_options(const EngineOptions& options, int model_positions, int vocab_size, int token_count,
                               const CachePolicy& policy) {
  const int tokens = step_tokens(options);
  const int slots = std::min(max_slots(options), tokens);
  const int verified = std::min(defaults_of(options.device).verified_tokens, tokens);
  return {.max_slots = slots,
          .max_tokens = tokens,
          .max_samples = std::clamp(defaults_of(options.device).step_samples, slots, tokens),
          .max_positions = max_positions(options, model_positions, policy),
          .token_count = token_count > 0 ? std::min(token_count, vocab_size) : vocab_size,
          .max_verified_tokens = options.num_speculative_tokens > 0 ? verified : 0,
          .activations = options.activations,
          .frees_windows = policy.windowed > 0};
}

int cache_pages(const EngineOptions& options, const BackendOptions& bounds, std::int64_t page_bytes,
                std::int64_t free_bytes, const CachePolicy& policy) {
  const bool on_gpu = options.device == Device::kCuda;
  const auto shortage = [&](std::int64_t tokens, std::int64_t pages, std::int64_t available, const char* remedy) {
    return OutOfMemory(text("a KV cache of ", tokens, " tokens needs ", size_text(pages * page_bytes), ", but ",
                            size_text(available), " of ", on_gpu ? "GPU memory" : "memory",
                            " is left for it after the weights; ", remedy));
  };

  if (options.kv_cache_tokens > 0) {
    const std::int64_t pages = asked_pages(options, policy);
    if (pages > free_bytes / page_bytes)
      throw shortage(options.kv_cache_tokens, pages, free_bytes, "lower --kv-cache-tokens");
    return static_cast<int>(pages);
  }

  const auto share = static_cast<std::int64_t>(static_cast<double>(free_bytes) * options.gpu_memory_utilization);
  const std::int64_t available = on_gpu ? share : free_bytes;
  const int least_tokens = std::max(options.max_model_len, kPageTokens);
  const std::int64_t least = policy.pages_for(least_tokens);
  if (least > available / page_bytes) {
    throw shortage(least_tokens, least, available,
                   options.max_model_len > 0 ? "lower --max-model-len, or free some memory"
                                             : "free some memory, or use a smaller model");
  }
  const std::int64_t budget = on_gpu ? share : std::min(defaults_of(options.device).cache_bytes, free_bytes / 2);
  const std::int64_t usable = std::min(bounds.max_slots * policy.pages_for(bounds.max_positions), kMostPages);
  return static_cast<int>(std::min(std::max(budget / page_bytes, least), usable));
}

}  // namespace halfweight
