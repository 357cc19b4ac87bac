#include <gmock/gmock.h>

#include "engine/cache_forecast.h"
#include "engine/output_lengths.h"
#include "engine/rig.h"

namespace halfweight::test {
namespace {

TEST(CacheForecast, PeaksJustBeforeASequenceEndsWhileTheNewcomerRuns) {
  CacheForecast forecast;
  forecast.assign({{.steps = 100, .growth = 10, .freed = 5}});
  forecast.add({.steps = 20, .growth = 2, .freed = 50});
  EXPECT_DOUBLE_EQ(forecast.peak_with({.steps = 10, .growth = 1}), 3);
  EXPECT_DOUBLE_EQ(forecast.peak_with({.steps = 200, .growth = 20}), 6);
  EXPECT_DOUBLE_EQ(forecast.peak_with({.steps = 1000, .growth = 100}), 45);
}

/// The share of the guesses, for outputs of this length, by which they get at most `tokens` more.
double share_ending_within(const OutputLengths& lengths, int length, int tokens) {
  constexpr int kDraws = 1000;
  int ended = 0;
  for (int draw = 0; draw < kDraws; ++draw) ended += lengths.guess(length, 5000, draw) <= tokens ? 1 : 0;
  return static_cast<double>(ended) / kDraws;
}

TEST(OutputLengths, GuessesAreSpreadLikeTheOutputsSeenLately) {
  OutputLengths lengths;
  const auto serve = [&](int outputs, int short_length) {
    for (int i = 0; i < outputs; ++i) {
      const int length = i % 4 == 0 ? 400 : short_length;
      for (int token = 1; token <= length; ++token) lengths.note_tokens(token, 1);
      lengths.note_stop(length);
      lengths.update();
    }
  };
  serve(400, 47);
  EXPECT_LT(share_ending_within(lengths, 0, 30), 0.01);
  EXPECT_NEAR(share_ending_within(lengths, 0, 100), 0.6, 0.15);
  EXPECT_LT(share_ending_within(lengths, 100, 200), 0.02);  // Those that got past the short ones are long.
  serve(4000, 400);
  EXPECT_LT(share_ending_within(lengths, 0, 100), 0.05);
  EXPECT_EQ(lengths.guess(0, 7, 0), 7);
  EXPECT_EQ(lengths.guess(INT_MAX - 7, 7, 0), 7);
}

constexpr BackendOptions kForecastBounds{.max_slots = 32, .max_tokens = 200, .max_samples = 32, .max_positions = 512};

TEST(Forecast, LongOutputsWaitForRoomInPlaceOfBeingPreempted) {
  const auto preemptions = [](int forecast_steps) {
    Rig rig(kForecastBounds, 100, 2, {.forecast_steps = forecast_steps});
    std::vector<Request> requests(60);
    for (int i = 0; Request& each : requests) each = {.prompt = {1, 2, 3}, .params = exactly(100 + (i++ * 37 % 150))};
    rig.add_group(requests);
    rig.drain();
    return rig.scheduler.metrics().preemptions;
  };
  EXPECT_GT(preemptions(0), 30);
  EXPECT_LT(preemptions(512), 4);
}

TEST(Forecast, RequestsThatFitExactlyAllStartAtOnce) {
  Rig rig(kForecastBounds, 8 * 4, 2, {.forecast_steps = 512});
  for (int i = 0; i < 8; ++i) rig.add({1, 2, 3, 4}, exactly(60));
  rig.step();
  EXPECT_EQ(rig.scheduler.metrics().running, 8);
}

TEST(Forecast, ALooseLimitHoldsNobodyBackOnceOutputsHaveProvedShort) {
  Rig rig(kForecastBounds, 100, 2, {.forecast_steps = 512});
  const SamplingParams params{.max_tokens = 500, .seed = 1, .logit_bias = {{kEos, 100.0F}}, .min_tokens = 3};
  rig.add_group({{.prompt = {1, 2, 3}, .params = params, .n = 120}});
  rig.step();
  EXPECT_LT(rig.scheduler.metrics().running, 8);
  int most_running = 0;
  while (rig.scheduler.metrics().waiting > 0) {
    rig.step();
    most_running = std::max(most_running, rig.scheduler.metrics().running);
  }
  EXPECT_GT(most_running, 12);
}

TEST(Forecast, ARepeatedCallGetsTheSameSteps) {
  Rig rig(kForecastBounds, 100, 2, {.token_multiple = 4, .rests_excess = true, .forecast_steps = 512});
  std::vector<Request> requests(41);
  for (int i = 0; Request& each : requests) {
    each = {
        .prompt = {1, 2, 3},
        .params = {.max_tokens = 500, .seed = 1, .logit_bias = {{kEos, 100.0F}}, .min_tokens = 5 + (i++ * 37 % 90)}};
  }
  const auto step_sizes = [&] {
    const std::size_t first = rig.backend.steps().size();
    rig.add_group(requests);
    rig.drain();
    std::vector<std::size_t> sizes;
    for (std::size_t i = first; i < rig.backend.steps().size(); ++i) sizes.push_back(rig.backend.steps()[i].size());
    return sizes;
  };
  const std::vector<std::size_t> first_call = step_sizes();
  EXPECT_EQ(step_sizes(), first_call);
}

TEST(Forecast, ShortRequestsCannotKeepALongOneWaitingForEver) {
  Rig rig(kForecastBounds, 32, 2, {.forecast_steps = 512});
  rig.add({1}, exactly(40));
  const RequestId longest = rig.add(std::vector<Token>(400, 5), exactly(110));
  for (int step = 0; step < 100; ++step) {
    if (step % 10 == 0) rig.add({2}, exactly(40));
    rig.step();
  }
  EXPECT_FALSE(rig.transcripts[longest].tokens.empty());
}

}  // namespace
}  // namespace halfweight::test
