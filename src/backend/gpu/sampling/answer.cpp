#include "backend/gpu/sampling/device_sampler.h"

namespace halfweight::gpu {

Answer to_answer(const DeviceAnswer& answer, const Query& query) {
  Answer result{.logprobs = {.chosen = {.token = answer.token}}, .finite = answer.finite != 0};
  if (!result.finite || query.top == kNoLogprobs) return result;
  result.logprobs.chosen = {.token = answer.token, .logprob = answer.logprob, .rank = answer.rank};
  if (query.top > kMaxDeviceTop) return result;
  for (int i = 0; i < query.top; ++i) {
    result.logprobs.top.push_back({.token = answer.top[i].token, .logprob = answer.top[i].logprob, .rank = i + 1});
  }
  return result;
}

}  // namespace halfweight::gpu
