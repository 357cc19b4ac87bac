// Drives a back end as the engine would, and compares every answer with the reference.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <vector>

#include "backend/devices.h"
#include "backend/reference.h"

namespace halfweight::test {

/// Tests that run on each device that the machine has.
class DeviceTest : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (GetParam() == Device::kCuda && !cuda_available()) GTEST_SKIP() << "needs a GPU and a CUDA build";
  }
};

inline auto all_devices() { return testing::Values(Device::kCpu, Device::kCuda); }
inline std::string device_label(const testing::TestParamInfo<Device>& info) {
  return std::array{"auto", "cpu", "cuda"}[static_cast<int>(info.param)];
}

/// Expects each row to be about as near to `exact` as `rounded` is.
void expect_within_rounding(const Rows& actual, const Rows& exact, const Rows& rounded);

struct Limits {
  int slots = 8;
  int tokens = 256;
  int positions = 512;
  int pages = 128;
  int verified = 0;
};

class Harness {
 public:
  enum class Ask : std::uint8_t {
    kNothing,
    /// Draw after the last token.
    kLast,
    /// Draw after the last token, and also score each earlier token's successor.
    kAll,
  };
  /// A request's share of a step.
  struct Feed {
    int request = 0;
    /// How many of the prompt's tokens to take, or 1 for the last token drawn.
    int count = 1;
    Ask ask = Ask::kLast;
  };
  struct Request {
    int slot = 0;
    /// The prompt, and the draws that have been collected.
    std::vector<Token> tokens;
    int prompt_size = 0;
    int fed = 0;
    std::vector<int> pages;
    /// For each position that was fed, the number of tokens in its step.
    std::vector<int> step_tokens;
    /// For each position, the log-probabilities of the next token, or none if they were not finite.
    std::map<int, std::vector<double>> answers;
  };

  Harness(Device device, const Plan& plan, const TensorSource& tensors, Limits limits = {});

  [[nodiscard]] Backend& backend() { return *backend_; }
  [[nodiscard]] const Request& request(int index) const { return requests_[index]; }

  /// Starts a request and returns its index. Random prompts never hold token 0.
  int add(std::vector<Token> prompt);
  int add_random(int length);
  /// Frees a request's slot and pages; they are the next to be used.
  void release(int index);

  /// Submits a step, with as many in flight as the back end allows.
  void step(std::vector<Feed> feeds, bool verifies = false);
  /// Feeds each of `requests` its last draw, `steps` times.
  void decode(const std::vector<int>& requests, int steps);
  /// Collects every step.
  void drain();

  /// Checks every answer so far, of all requests but `ignored`. Where experts nearly tie, the reference takes those
  /// that explain the answers best.
  void expect_correct(int ignored = -1);

 private:
  struct Asked {
    int request = 0;
    int position = 0;
    Token target = kDraw;
  };

  void collect();
  void record(const Asked& asked, const SampleResult& answer);

  int vocab_size_;
  Reference exact_;
  Reference rounded_;
  std::unique_ptr<Backend> backend_;
  std::mt19937 random_{1};
  std::vector<int> free_slots_;
  std::vector<int> free_pages_;
  std::vector<Request> requests_;
  std::deque<std::vector<Asked>> in_flight_;
};

/// Checks two requests through prefill, a mixed step and decoding. The longer prompt has `length` tokens, at least 22.
void expect_correct_steps(Device device, const Plan& plan, const TensorSource& tensors, int length = 70);

}  // namespace halfweight::test
