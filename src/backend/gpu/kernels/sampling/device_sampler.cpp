#include "backend/gpu/kernels/sampling/device_sampler.h"

#include "base/text.h"
#include "sampling/sampler.h"

namespace halfweight::gpu {

SampleResult to_result(const DeviceResult& raw, const SampleRequest& sample) {
  SampleResult result{.logprobs = {.chosen = {.token = raw.token}}, .finite = raw.finite != 0};
  if (!result.finite || sample.top == kNoLogprobs) return result;
  result.logprobs.chosen = {.token = raw.token, .logprob = raw.logprob, .rank = raw.rank};
  if (sample.top > kMaxDeviceTop) return result;
  for (int i = 0; i < sample.top; ++i) {
    result.logprobs.top.push_back({.token = raw.top[i].token, .logprob = raw.top[i].logprob, .rank = i + 1});
  }
  return result;
}

Sampler::Sampler(int vocab_size, int token_count, int max_slots, int max_samples)
    : vocab_size_(vocab_size),
      token_count_(token_count),
      max_samples_(max_samples),
      last_drawn_(max_slots),
      tallies_(static_cast<std::size_t>(max_slots) * vocab_size),
      biases_(tallies_.size()) {}

void Sampler::set_history(const History& history, Stream stream) {
  const std::size_t row = static_cast<std::size_t>(history.slot) * vocab_size_;
  TallyUpdate update{.tally_row = tallies_.data() + row, .bias_row = biases_.data() + row};
  check(cudaMemsetAsync(update.tally_row, 0, vocab_size_ * sizeof(sampling::Tally), stream),
        "clearing a request's history");
  const sampling::Tallies tallies = sampling::tally(history);
  for (auto entry = tallies.begin(); entry != tallies.end();) {
    int count = 0;
    for (; count < TallyUpdate::kCapacity && entry != tallies.end(); ++count, ++entry) {
      update.tokens[count] = entry->first;
      update.tallies[count] = entry->second.tally;
      update.biases[count] = entry->second.bias;
    }
    launch_tally_update(update, count, stream);
  }
}

void Sampler::launch(const float* logits, std::size_t logits_stride, const SampleRequest* device_samples, int count,
                     DeviceResult* out, Stream stream, const std::uint32_t* masks) {
  if (count > max_samples_) throw Error(text("a step has ", count, " samples, but the limit is ", max_samples_));
  if (count == 0) return;
  launch_sample({.logits = logits,
                 .logits_stride = logits_stride,
                 .samples = device_samples,
                 .out = out,
                 .last_drawn = last_drawn_.data(),
                 .masks = masks,
                 .tallies = tallies_.data(),
                 .biases = biases_.data(),
                 .vocab_size = vocab_size_,
                 .token_count = token_count_},
                count, stream);
}

}  // namespace halfweight::gpu
