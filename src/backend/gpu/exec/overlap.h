// Overlaps attention, which memory limits, with GEMMs, which arithmetic limits, as NanoFlow does (Zhu et al.).
//
// A large step runs as two micro-batches, each on its own half of the SMs. Half of the tokens on half of the SMs take
// their GEMMs as long as the whole step would on all. But half of the SMs can read nearly all that memory delivers, so
// decode attention takes little more than half as long, provided that the other micro-batch is in its GEMMs meanwhile.
// To that end the second one starts its first attention when the first has ended its own, and so stays behind it.
#pragma once

#include <optional>

#include "backend/gpu/exec/executor.h"
#include "backend/gpu/exec/micro_batches.h"

namespace halfweight::gpu {

class Overlap {
 public:
  /// Returns null if the GPU cannot be divided, or if no step within the options would gain.
  static std::unique_ptr<Overlap> make(Context& context, const DeviceModel& model, const BackendOptions& options,
                                       const Tuning& tuning);
  Overlap(std::span<Context* const> halves, const DeviceModel& model, const BackendOptions& options,
          const Tuning& tuning);

  /// The step's micro-batches, or nothing if it is faster as a whole.
  [[nodiscard]] std::optional<MicroBatches> split(const Step& step) const;

  [[nodiscard]] const StepLayout& layout(int batch) const { return workers_[batch].layout; }
  [[nodiscard]] const float* logits(int batch) const { return workers_[batch].executor.logits(); }
  /// On the device: see `Executor::fallbacks`.
  [[nodiscard]] const unsigned long long* fallbacks(int batch) const { return workers_[batch].executor.fallbacks(); }

  /// Queues both micro-batches, after the work that `stream` has now and before the work that it gets later.
  void enqueue(const std::array<Pass, 2>& passes, bool share_prompt, Stream stream) const;

 private:
  struct Worker {
    Worker(Context& context, const DeviceModel& model, const BackendOptions& limits, const Tuning& tuning);

    OwnedStream stream;
    StepLayout layout;
    Executor executor;
    Event ended = make_event();
  };

  BackendOptions limits_;
  std::array<Worker, 2> workers_;
  Event started_ = make_event();
  /// For each layer, the end of the first micro-batch's attention.
  std::vector<Event> attended_;
};

}  // namespace halfweight::gpu
