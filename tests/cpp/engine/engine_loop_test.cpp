#include "halfweight/engine_loop.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <latch>
#include <map>
#include <memory>
#include <semaphore>
#include <thread>

#include "engine/loading.h"
#include "engine/mock_backend.h"
#include "engine/outputs.h"

namespace halfweight {
namespace {

constexpr BackendOptions kBounds{.max_slots = 4, .max_tokens = 24, .max_samples = 4, .max_positions = 64};
constexpr int kPages = 6;
constexpr int kPatienceMilliseconds = 60'000;

/// Calls a function before each `collect`, on the loop's thread.
class HookedBackend : public test::MockBackend {
 public:
  explicit HookedBackend(std::function<void()> hook) : MockBackend(kBounds, 2), hook_(std::move(hook)) {}

  std::vector<SampleResult> collect() override {
    if (hook_) hook_();
    return MockBackend::collect();
  }

 private:
  std::function<void()> hook_;
};

LoadedModel mock_model(std::function<void()> hook = {}) {
  auto backend = std::make_unique<HookedBackend>(std::move(hook));
  backend->allocate_cache(kPages);
  return {.info = {.vocab_size = test::kMockVocab, .token_count = test::kPoison, .max_model_len = 64},
          .backend = std::move(backend),
          .scheduling = {.backend = kBounds, .pages = kPages, .prefix_caching = true, .mixed_tokens = 8}};
}

RequestId add(EngineLoop& loop, int tokens, int n = 1, bool constrained = false) {
  const Request request{.prompt = std::vector<Token>(20, 3),
                        .params = {.max_tokens = tokens, .seed = 1, .constrained = constrained},
                        .n = n};
  return loop.add(std::span(&request, 1));
}

bool readable(const EngineLoop& loop, int milliseconds) {
  pollfd watch{.fd = loop.descriptor(), .events = POLLIN};
  return poll(&watch, 1, milliseconds) == 1;
}

/// Gathers a loop's outputs as a server would.
class Reader {
 public:
  explicit Reader(EngineLoop& loop) : loop_(&loop) {}

  /// Reads until the request has ended, or has this many tokens.
  const Output& await(RequestId request, std::size_t tokens = SIZE_MAX) {
    const Output& whole = outputs_[request];
    while (whole.finish_reason == FinishReason::kNone && whole.tokens.size() < tokens) {
      if (!readable(*loop_, kPatienceMilliseconds)) throw Error("the loop hangs");
      for (const Output& news : loop_->take()) extend(outputs_[news.request], news);
    }
    return whole;
  }

 private:
  EngineLoop* loop_;
  std::map<RequestId, Output> outputs_;
};

TEST(EngineLoop, ServesManyThreadsAndGetsEveryPageBack) {
  EngineLoop loop(mock_model());
  Reader reader(loop);
  const std::vector<Token> alone = reader.await(add(loop, 30)).tokens;
  ASSERT_EQ(alone.size(), 30);

  std::array<std::vector<RequestId>, 4> kept;
  std::vector<std::jthread> clients;
  clients.reserve(kept.size());
  for (std::vector<RequestId>& requests : kept) {
    clients.emplace_back([&] {
      for (int i = 0; i < 8; ++i) {
        const RequestId first = add(loop, 30, 2);
        requests.push_back(first);
        EXPECT_LE(loop.metrics().used_pages, kPages);
        std::this_thread::yield();
        loop.abort(first + 1);
      }
    });
  }
  EXPECT_EQ(reader.await(add(loop, 30)).tokens, alone);
  clients.clear();
  for (const std::vector<RequestId>& requests : kept) {
    for (const RequestId request : requests) EXPECT_EQ(reader.await(request).tokens, alone);
  }
  reader.await(add(loop, 1));  // After the last abort.
  const EngineMetrics metrics = loop.metrics();
  EXPECT_EQ(metrics.waiting + metrics.running + metrics.used_pages, 0);
  EXPECT_GT(metrics.cached_prompt_tokens, 0);
  EXPECT_FALSE(readable(loop, 0));
}

TEST(EngineLoop, OthersRunWhileARequestWaitsForItsMask) {
  EngineLoop loop(mock_model());
  Reader reader(loop);
  const RequestId constrained = add(loop, 3, 1, true);
  for (const Token token : {7, 2, 9}) {
    EXPECT_EQ(reader.await(add(loop, 5)).tokens.size(), 5);
    const std::size_t before = reader.await(constrained, 0).tokens.size();
    std::jthread([&] { loop.allow(constrained, std::array{1U << static_cast<unsigned>(token)}); }).join();
    reader.await(constrained, before + 1);
  }
  EXPECT_EQ(reader.await(constrained).tokens, (std::vector<Token>{7, 2, 9}));
}

TEST(EngineLoop, NoCallWaitsForTheDeviceAndAFaultFailsEveryRequest) {
  std::binary_semaphore entered(0);
  std::binary_semaphore resume(0);
  EngineLoop loop(mock_model([&] {
    entered.release();
    resume.acquire();
    throw Error("the device is on fire");
  }));
  const RequestId first = add(loop, 30, 6);
  entered.acquire();
  const RequestId last = add(loop, 30, 1, true);
  loop.abort(first);
  EXPECT_EQ(loop.metrics().waiting, 7);
  EXPECT_EQ(loop.failure(), std::nullopt);
  resume.release();

  Reader reader(loop);
  for (RequestId request = first + 1; request <= last; ++request) {
    EXPECT_EQ(reader.await(request).finish_reason, FinishReason::kError);
    EXPECT_EQ(reader.await(request).error, "the device is on fire");
  }
  EXPECT_THROW(add(loop, 1), EngineDead);
  loop.close();
  EXPECT_EQ(loop.failure(), "the device is on fire");
}

TEST(EngineLoop, AStuckStepFailsEveryRequestAndDoesNotHoldUpClosing) {
  const auto resume = std::make_shared<std::latch>(1);
  LoadedModel model = mock_model([resume] { resume->wait(); });
  model.stall_limits.waiting = std::chrono::milliseconds(60);
  {
    EngineLoop loop(std::move(model));
    const RequestId first = add(loop, 30, 6);
    Reader reader(loop);
    for (RequestId request = first; request < first + 6; ++request) {
      EXPECT_EQ(reader.await(request).finish_reason, FinishReason::kError);
      EXPECT_EQ(reader.await(request).error, loop.failure());
    }
    EXPECT_NE(loop.failure().value_or("").find("stuck"), std::string::npos);
    EXPECT_THROW(add(loop, 1), EngineDead);
  }
  // A thread that comes back after all frees the back end, and with it the hook.
  resume->count_down();
  while (resume.use_count() > 1) std::this_thread::yield();
}

TEST(EngineLoop, AnIdleLoopIsNotStuck) {
  LoadedModel model = mock_model();
  model.stall_limits.waiting = std::chrono::milliseconds(6);
  EngineLoop loop(std::move(model));
  EXPECT_FALSE(readable(loop, 100));
  EXPECT_EQ(loop.failure(), std::nullopt);
}

TEST(EngineLoop, AForkedChildIsRefusedAndLeavesTheParentsOutputsAlone) {
  auto loop = std::make_unique<EngineLoop>(mock_model());
  const RequestId request = add(*loop, 1);
  ASSERT_TRUE(readable(*loop, kPatienceMilliseconds));
  const pid_t child = fork();
  if (child == 0) {
    alarm(kPatienceMilliseconds / 1000);
    EXPECT_THROW(add(*loop, 1), EngineDead);
    EXPECT_NE(loop->failure().value_or("").find("forked"), std::string::npos);
    EXPECT_TRUE(loop->take().empty());
    loop->abort(request);
    loop->close();
    loop.reset();
    _exit(HasFailure() ? 1 : 0);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(Reader(*loop).await(request).tokens.size(), 1);
}

TEST(EngineLoop, ClosingEndsWhatIsUnfinished) {
  EngineLoop loop(mock_model());
  const RequestId stuck = add(loop, 1, 1, true);
  add(loop, 40, 8);
  const std::jthread other([&] { loop.close(); });
  loop.close();
  EXPECT_EQ(Reader(loop).await(stuck).error, "the engine was shut down");
  EXPECT_THROW(add(loop, 1), EngineDead);
}

}  // namespace
}  // namespace halfweight
