#include "engine/sizing.h"

#include "engine/refusal.h"

namespace halfweight {
namespace {

using test::refuses;

constexpr int kModelPositions = 131'072;
constexpr std::int64_t kPageBytes = 2'000'000;
constexpr std::int64_t kGigabyte = 1'000'000'000;

BackendOptions bounds(const EngineOptions& options) { return backend_options(options, kModelPositions, 1000, 0); }

int pages(const EngineOptions& options, std::int64_t free_bytes) {
  return cache_pages(options, bounds(options), kPageBytes, free_bytes);
}

auto sizes_are(int slots, int tokens, int samples, int positions, int token_count) {
  using testing::Field;
  return AllOf(Field(&BackendOptions::max_slots, slots), Field(&BackendOptions::max_tokens, tokens),
               Field(&BackendOptions::max_samples, samples), Field(&BackendOptions::max_positions, positions),
               Field(&BackendOptions::token_count, token_count), Field(&BackendOptions::max_verified_tokens, 0));
}

TEST(Sizing, AStepHasRoomForEverySlot) {
  EXPECT_THAT(bounds({.device = Device::kCuda, .max_num_seqs = 0}), sizes_are(256, 2048, 256, kModelPositions, 1000));
  EXPECT_THAT(bounds({.device = Device::kCpu, .max_num_seqs = 1000}),
              sizes_are(1000, 1000, 1000, kModelPositions, 1000));
  EXPECT_THAT(bounds({.device = Device::kCuda, .kv_cache_tokens = 20, .max_num_batched_tokens = 7}),
              sizes_are(7, 7, 7, 32, 1000));
}

TEST(Sizing, OnlyOfflineWorkOnALargeGpuTakesLargerBatches) {
  const auto sizes = [](const EngineOptions& options, std::int64_t gigabytes) {
    const BackendOptions limits = bounds(for_throughput(options, gigabytes * kGigabyte));
    return std::pair(limits.max_slots, limits.max_tokens);
  };
  const EngineOptions open{.device = Device::kCuda, .max_num_seqs = 0};
  EXPECT_EQ(sizes(open, 80), std::pair(512, 8192));
  EXPECT_EQ(sizes(open, 48), std::pair(512, 4096));
  EXPECT_EQ(sizes(open, 24), std::pair(256, 2048));
  EXPECT_EQ(sizes(for_serving(open, Device::kCuda), 80), std::pair(256, 2048));
  EXPECT_EQ(sizes({.device = Device::kCuda, .max_num_seqs = 9, .max_num_batched_tokens = 99}, 80), std::pair(9, 99));
}

TEST(Sizing, WindowsLetTheSameCacheHoldALongerContext) {
  constexpr CachePolicy kLikeGemma{.windowed = 5, .window = 1024, .step_tokens = 2048};
  const EngineOptions options{.device = Device::kCuda, .kv_cache_tokens = 16'000};
  const BackendOptions limits = backend_options(options, kModelPositions, 1000, 0, kLikeGemma);
  EXPECT_EQ(limits.max_positions, 80'000);
  EXPECT_EQ(cache_pages(options, limits, kPageBytes / 6, 10 * kGigabyte, kLikeGemma), 6000);
}

TEST(Sizing, DraftsFitAStepEvenWithOneSlot) {
  EngineOptions options{.device = Device::kCuda, .max_num_seqs = 1, .num_speculative_tokens = 7};
  EXPECT_EQ(bounds(options).max_verified_tokens, 32);
  options.max_num_batched_tokens = 5;
  EXPECT_EQ(bounds(options).max_verified_tokens, 5);
  EXPECT_EQ(bounds(options).max_samples, 5);
}

TEST(Sizing, TheTokenizerCannotWidenTheVocabulary) {
  EXPECT_EQ(backend_options({}, 64, 1000, 990).token_count, 990);
  EXPECT_EQ(backend_options({}, 64, 1000, 1010).token_count, 1000);
}

TEST(Sizing, TheGpuCacheTakesItsShareOrAllThatRequestsCanUse) {
  EXPECT_EQ(pages({.device = Device::kCuda}, 10 * kGigabyte), 4500);
  EXPECT_EQ(pages({.device = Device::kCuda, .gpu_memory_utilization = 0.5}, 10 * kGigabyte), 2500);
  EXPECT_EQ(pages({.device = Device::kCuda, .max_model_len = 32, .max_num_seqs = 9}, 10 * kGigabyte), 2 * 9);
  EXPECT_EQ(pages({.device = Device::kCuda, .kv_cache_tokens = 17}, 10 * kGigabyte), 2);
}

TEST(Sizing, TheCpuCacheIsModestUnlessTheContextNeedsMore) {
  EXPECT_EQ(pages({.device = Device::kCpu}, 100 * kGigabyte), 536);
  EXPECT_EQ(pages({.device = Device::kCpu}, kGigabyte), 250);
  EXPECT_EQ(pages({.device = Device::kCpu, .max_model_len = 32'000}, 100 * kGigabyte), 2000);
}

TEST(Sizing, RefusesWhatWasAskedForAndDoesNotFit) {
  EXPECT_THAT([] { bounds({.max_model_len = 200'000}); }, refuses("the model's context is 131072"));
  EXPECT_THAT([] { bounds({.max_model_len = 100, .kv_cache_tokens = 50}); }, refuses("kv_cache_tokens is only 50"));
  EXPECT_THAT([] { pages({.device = Device::kCuda, .kv_cache_tokens = 16'000}, kGigabyte); },
              refuses<Error>("16000 tokens needs 2.0 GB, but 1.0 GB of GPU memory"));
  EXPECT_THAT([] { pages({.device = Device::kCuda, .max_model_len = 16'000}, kGigabyte); },
              refuses<Error>("lower --max-model-len"));
  EXPECT_THAT([] { pages({.device = Device::kCpu}, 0); }, refuses<Error>("smaller model"));
}

}  // namespace
}  // namespace halfweight
