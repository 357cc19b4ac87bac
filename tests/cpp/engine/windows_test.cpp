// Layers with a sliding window free their old pages. scheduler_test.cpp has the property test.
#include <gmock/gmock.h>

#include "engine/loading.h"
#include "engine/on_each_device.h"
#include "engine/rig.h"

namespace halfweight::test {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

/// The groups of a model in which every `period`th layer has no window.
CacheGroups groups_of(int layers, int period, bool frees_windows = true) {
  Plan plan;
  for (int layer = 1; layer <= layers; ++layer) plan.blocks.push_back({{.window = layer % period == 0 ? 0 : 1024}});
  return cache_groups(plan, frees_windows);
}

TEST(CacheGroups, DealLayersIntoFewGroupsWithLittlePadding) {
  const auto are = [](int full, int windowed, int layers) {
    return FieldsAre(full, windowed, windowed > 0 ? 1024 : 0, layers, testing::_);
  };
  EXPECT_THAT(groups_of(32, 1), are(1, 0, 32));
  EXPECT_THAT(groups_of(48, 6, false), are(1, 0, 48));
  EXPECT_THAT(groups_of(48, 6), are(1, 5, 8));
  EXPECT_THAT(groups_of(62, 6), are(2, 11, 5));
  EXPECT_THAT(groups_of(24, 2), are(1, 1, 12));
  EXPECT_THAT(groups_of(32, 99), are(0, 1, 32));
}

TEST(CacheGroups, GiveEachLayerAPlaceOfItsOwnInAGroupOfItsKind) {
  for (int layers = 1; layers < 100; ++layers) {
    for (int period = 1; period < 9; ++period) {
      const CacheGroups groups = groups_of(layers, period);
      std::set<std::pair<int, int>> taken;
      for (int layer = 1; const auto [group, index] : groups.places) {
        ASSERT_TRUE(group < groups.count() && index < groups.layers && taken.emplace(group, index).second);
        ASSERT_TRUE(layer++ % period != 0 || group < groups.full);
      }
    }
  }
}

TEST(CachePolicy, FindsTheLongestTextThatFits) {
  constexpr int kLimit = 1000;
  for (const CachePolicy policy : {CachePolicy{}, {1, 5, 100, 30}, {2, 1, 7, 1}, {0, 1, 100, 30}}) {
    for (int pages = 0; pages < 200; ++pages) {
      const int length = policy.longest_text(pages, kLimit);
      ASSERT_LE(policy.pages_for(length), pages);
      ASSERT_TRUE(length == kLimit || policy.pages_for(length + 1) > pages);
    }
  }
}

constexpr BackendOptions kBounds{.max_slots = 4, .max_tokens = 32, .max_samples = 4, .max_positions = 1024};
constexpr CachePolicy kPolicy{.windowed = 5, .window = 33, .step_tokens = kBounds.max_tokens, .alignment = 16};

std::vector<Token> text_of(int length, int seed = 0) {
  std::vector<Token> text;
  while (std::ssize(text) < length) text.push_back(sampling::split_mix(seed, static_cast<int>(text.size())) % kPoison);
  return text;
}

TEST(Windows, FourLongTextsRunAtOnceInTheRoomThatOneWouldFill) {
  Rig rig(kBounds, kPolicy.groups() * 1024 / kPageTokens, 2,
          {.cache = kPolicy, .prefix_caching = true, .forecast_steps = 512});
  for (int i = 0; i < 4; ++i) rig.add(text_of(800, i), exactly(220));
  rig.step();
  EXPECT_EQ(rig.scheduler.metrics().running, 4);
  rig.drain();
  EXPECT_EQ(rig.scheduler.metrics().preemptions, 0);
  for (int i = 0; i < 4; ++i)
    EXPECT_EQ(rig.transcripts[i].fields(), run_alone(text_of(800, i), exactly(220), 1024).fields());
}

TEST(Windows, APrefixIsFoundWhereverItsWindowIsStillCached) {
  for (const int full : {0, 1}) {
    CachePolicy policy = kPolicy;
    policy.full = full;
    const auto hits = [&](int pages) {
      Rig rig(kBounds, pages, 2, {.cache = policy, .prefix_caching = true});
      return std::array{rig.cached_tokens(text_of(801)), rig.cached_tokens(text_of(810)),
                        rig.cached_tokens(text_of(401)), rig.cached_tokens(text_of(401))};
    };
    EXPECT_THAT(hits(1000), ElementsAre(0, 800, 400, 400));
    // The window of the middle has been evicted. Computing that far again brings it back.
    EXPECT_THAT(hits(130), ElementsAre(0, 800, 0, 400));
  }
}

TEST(Windows, CompletionsOfOnePromptShareItsWindow) {
  Rig rig(kBounds, 130, 2, {.cache = kPolicy, .prefix_caching = true});
  rig.add_group({{.prompt = text_of(801), .params = exactly(3), .n = 4}});
  rig.drain();
  EXPECT_EQ(rig.computed(), 800 + (4 * 3));
}

class WindowsOnADevice : public OnEachDevice {};

TEST_P(WindowsOnADevice, FreeingPagesHoldsALongerContextAndChangesNoResult) {
  // The first has a full group and three windowed ones, and the second only a windowed one.
  for (const char* family : {"gemma3_text", "mistral"}) {
    SCOPED_TRACE(family);
    write_tiny_checkpoint(folder(), {.family = family,
                                     .hidden_size = 64,
                                     .layers = 4,
                                     .ffn_size = 64,
                                     .max_positions = 1024,
                                     .window = 40,
                                     .extra_config = R"("sliding_window_pattern": 4)"});
    const auto load = [&](std::int64_t tokens, bool frees_windows) {
      const EngineOptions options = on_device({.kv_cache_tokens = tokens, .max_num_batched_tokens = 64});
      return Engine(load_model(folder(), options, 0, {}, make_backend, frees_windows));
    };
    Engine freeing = load(448, true);
    Engine keeping = load(1024, false);
    EXPECT_EQ(freeing.info().max_model_len, 1024);
    EXPECT_EQ(freeing.info().kv_bytes_per_token, keeping.info().kv_bytes_per_token);

    const std::vector prompts = {text_of(700), text_of(690), text_of(150, 1)};
    const std::vector<Output> outputs =
        freeing.generate(prompts, {.max_tokens = 140, .seed = 1, .ignore_eos = true, .logprobs = 0});
    EXPECT_GT(freeing.metrics().cached_prompt_tokens, 600);
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      std::vector<Token> text = prompts[i];
      text.insert(text.end(), outputs[i].tokens.begin(), outputs[i].tokens.end());
      const auto scores = keeping.generate({text}, {.max_tokens = 1, .prompt_logprobs = 0}).front().prompt_logprobs;
      // On a GPU, steps of different shapes round differently.
      const float tolerance = GetParam() == Device::kCpu ? 0 : 0.12F;
      for (std::size_t t = 0; t < outputs[i].tokens.size(); ++t)
        ASSERT_NEAR(outputs[i].logprobs[t].chosen.logprob, scores[prompts[i].size() - 1 + t].chosen.logprob, tolerance);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, WindowsOnADevice, testing::ValuesIn(kDevices), device_name);

}  // namespace
}  // namespace halfweight::test
