#pragma once

#include <array>
#include <cstddef>

#include "backend/gpu/runtime/context.h"
#include "sampling/rules.h"
#include "sampling/sample.h"

namespace halfweight::gpu {

/// The most alternatives that the device lists. For a larger `SampleRequest::top` it lists none: fill the result's list
/// with `sampling::top_logprobs`, if the result is finite.
inline constexpr int kMaxDeviceTop = 20;

/// A `SampleResult` as the device writes it. It writes only what the sample asks for, and never reads it.
struct DeviceResult {
  struct Entry {
    Token token;
    float logprob;
  };
  Token token;
  int finite;
  float logprob;
  int rank;
  std::array<Entry, kMaxDeviceTop> top;
};

SampleResult to_result(const DeviceResult& raw, const SampleRequest& sample);

/// See `Sampler::launch`.
struct SampleArguments {
  const float* logits;
  std::size_t logits_stride;
  const SampleRequest* samples;
  DeviceResult* out;
  Token* last_drawn;
  const std::uint32_t* masks;
  sampling::Tally* tallies;
  const float* biases;
  int vocab_size;
  int token_count;
};

void launch_sample(const SampleArguments& args, int count, Stream stream);
template <KernelSet>
void launch_sample(const SampleArguments& args, int count, Stream stream);

/// Part of a history. It travels as a kernel's argument, so no host buffer has to outlive the call.
struct TallyUpdate {
  /// Keeps the arguments within 4 KB.
  static constexpr int kCapacity = 384;

  sampling::Tally* tally_row;
  float* bias_row;
  Token tokens[kCapacity];
  float biases[kCapacity];
  sampling::Tally tallies[kCapacity];
};

/// Writes the first `count` entries, once everything before has ended.
void launch_tally_update(const TallyUpdate& update, int count, Stream stream);

/// Samples on the GPU, with the tokens that `sampling::Sampler` would draw. It keeps each slot's history and
/// the token that the slot drew last.
class Sampler {
 public:
  /// Ids from `token_count` on are never drawn; it lies in [1, `vocab_size`]. Takes six bytes of device memory for each
  /// token of each slot.
  Sampler(int vocab_size, int token_count, int max_slots, int max_samples);

  /// Queues the change without waiting for the stream. Not for use in a graph.
  void set_history(const History& history, Stream stream);

  /// Queues one dependent launch, whose shape follows from `count` alone. Sample i is about the logits at
  /// `logits + i * logits_stride`, whatever its `row`, and has its result in `out[i]`, which may be pinned host memory.
  /// A sample with a negative slot is skipped. A slot has one draw at most, or only tentative ones. The logits are left
  /// as they are. `masks` are the step's, on the device.
  ///
  /// The samples are read before `await_inputs`, so no kernel of the step may write them.
  void launch(const float* logits, std::size_t logits_stride, const SampleRequest* device_samples, int count,
              DeviceResult* out, Stream stream, const std::uint32_t* masks = nullptr);

  /// On the device, the token that each slot drew last. It is always a valid id.
  [[nodiscard]] const Token* last_drawn() const { return last_drawn_.data(); }

 private:
  int vocab_size_;
  int token_count_;
  int max_samples_;
  DeviceBuffer<Token> last_drawn_;
  /// Both have `vocab_size_` entries for each slot. A bias means something only where its tally says so.
  DeviceBuffer<sampling::Tally> tallies_;
  DeviceBuffer<float> biases_;
};

}  // namespace halfweight::gpu
