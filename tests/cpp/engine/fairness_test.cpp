// How groups of requests share the slots, the pages and the room for prompts. Time is counted in steps.
#include <gmock/gmock.h>

#include "engine/rig.h"

namespace halfweight::test {
namespace {

constexpr BackendOptions kEightSlots{.max_slots = 8, .max_tokens = 32, .max_samples = 8, .max_positions = 1024};

/// Prompts of one length that share no page.
std::vector<Request> distinct_prompts(int count, int length, int tokens) {
  std::vector<Request> requests;
  for (int i = 0; i < count; ++i) {
    requests.push_back({.prompt = std::vector<Token>(length, i % 20), .params = exactly(tokens)});
    requests.back().prompt.front() = i / 20;
  }
  return requests;
}

/// The parameter is the pipeline's depth. It is also the number of steps to a short prompt's token on a busy device.
class Fairness : public testing::TestWithParam<int> {
 protected:
  static void run(Rig& rig, int steps) {
    for (; steps > 0; --steps) rig.step();
  }
  static int wait_of_newcomer(Rig& rig, int length = 3) {
    return rig.steps_to_first_token(rig.add(std::vector<Token>(length, 22), exactly(1)));
  }
  static RequestId add_completions(Rig& rig, int count, int tokens) {
    return rig.add_group({{.prompt = {1, 2}, .params = exactly(tokens), .n = count}});
  }
  static int started(Rig& rig, RequestId first, int count) {
    int with_tokens = 0;
    for (RequestId id = first; id < first + count; ++id) with_tokens += rig.transcripts[id].tokens.empty() ? 0 : 1;
    return with_tokens;
  }
};

TEST_P(Fairness, ANewcomerTakesASlotFromALargeGroupAndLaterOnesFindItFree) {
  Rig rig(kEightSlots, 500, GetParam());
  add_completions(rig, 1024, 500);
  run(rig, 5);
  ASSERT_EQ(rig.scheduler.metrics().running, 8);
  for (int i = 0; i < 10; ++i) {
    EXPECT_EQ(wait_of_newcomer(rig), GetParam());
    run(rig, 2);
  }
  EXPECT_EQ(rig.scheduler.metrics().preemptions, 1);
  run(rig, 64);
  EXPECT_EQ(rig.scheduler.metrics().running, 8);
}

TEST_P(Fairness, ANewcomerTakesPagesFromALargeGroup) {
  Rig rig(kEightSlots, 64, GetParam());
  rig.add_group(distinct_prompts(40, 200, 300));
  run(rig, 150);
  // Twelve pages, and seven steps of prompt.
  EXPECT_LE(wait_of_newcomer(rig, 190), 7 + GetParam());
}

TEST_P(Fairness, WithOneSlotANewcomerIsNext) {
  Rig rig({.max_slots = 1, .max_tokens = 8, .max_samples = 1, .max_positions = 64}, 8, GetParam());
  add_completions(rig, 100, 10);
  run(rig, 12);
  EXPECT_LE(wait_of_newcomer(rig), 11);
}

TEST_P(Fairness, ANewcomersPromptPassesAGroupsShorterPrompts) {
  Rig rig({.max_slots = 64, .max_tokens = 64, .max_samples = 64, .max_positions = 128}, 500, GetParam());
  rig.add_group(distinct_prompts(300, 40, 1));
  run(rig, 3);
  EXPECT_LE(wait_of_newcomer(rig, 60), 1 + GetParam());
}

TEST_P(Fairness, AShortPromptPassesALongOneThatWaitsForPagesButDoesNotStarveIt) {
  Rig rig(kEightSlots, 64, GetParam());
  rig.add(std::vector<Token>(640, 5), exactly(1));
  const RequestId blocked = rig.add(std::vector<Token>(800, 6), exactly(1));
  run(rig, 2);
  EXPECT_EQ(wait_of_newcomer(rig), GetParam());
  // The two long prompts take 45 steps by themselves, and have at least half of each step.
  for (int step = 0; step < 90; ++step) {
    rig.add(std::vector<Token>(20, 7), exactly(5));
    rig.step();
  }
  EXPECT_EQ(started(rig, blocked, 1), 1);
}

TEST_P(Fairness, TwoLargeGroupsShareTheSlotsEvenlyWithoutPreemption) {
  for (const int size : {100, 64}) {
    Rig rig(kEightSlots, 500, GetParam());
    const RequestId first = add_completions(rig, 100, 10);
    run(rig, 5);
    const RequestId second = add_completions(rig, size, 10);
    run(rig, 60);
    EXPECT_NEAR(started(rig, first, 100) - 8, started(rig, second, size), 1);
    EXPECT_EQ(rig.scheduler.metrics().preemptions, 0);
  }
}

TEST_P(Fairness, AFloodOfSingleRequestsDoesNotStarveAGroup) {
  Rig rig(kEightSlots, 500, GetParam());
  for (int i = 0; i < 500; ++i) rig.add({1, 2}, exactly(10));
  rig.step();
  const RequestId group = add_completions(rig, 4, 10);
  run(rig, 50);
  EXPECT_EQ(started(rig, group, 4), 4);
}

TEST_P(Fairness, SingleRequestsStartInOrderAndALoneGroupRunsJustAsTheyDo) {
  const std::vector<Request> requests = distinct_prompts(60, 30, 70);
  Rig singles(kEightSlots, 30, GetParam());
  Rig group(kEightSlots, 30, GetParam());
  for (const Request& request : requests) singles.add_group({request});
  group.add_group(requests);
  while (singles.scheduler.busy()) {
    singles.step();
    const int count = started(singles, 0, 60);
    ASSERT_EQ(started(singles, 0, count), count);
  }
  group.drain();
  EXPECT_GT(group.scheduler.metrics().preemptions, 0);
  EXPECT_EQ(group.backend.steps(), singles.backend.steps());
}

TEST_P(Fairness, ManyLikeGroupsComputeEachPromptOnce) {
  Rig rig(kEightSlots, 64, GetParam(), {.prefix_caching = true});
  for (Request& request : distinct_prompts(100, 65, 8)) {
    request.n = 4;
    rig.add_group({request});
  }
  rig.drain();
  EXPECT_EQ(rig.scheduler.metrics().preemptions, 0);
  EXPECT_LE(rig.computed(), 1.05 * 100 * (64 + (4 * 8)));
}

INSTANTIATE_TEST_SUITE_P(Depths, Fairness, testing::Values(1, 2));

}  // namespace
}  // namespace halfweight::test
