#include "backend/gpu/exec/overlap.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "backend/gpu/runtime/graph.h"

namespace halfweight::gpu {
namespace {

constexpr int kMostTokens = 2304;

/// The limits of a micro-batch. Prompts do not divide evenly, so it has room for a little more than half of a step.
BackendOptions halved(BackendOptions options) {
  constexpr int kSpare = 16;
  const auto halve = [](int& limit) { limit = std::min(limit, ceil_div(limit, 2) + kSpare); };
  options.max_tokens = std::min(options.max_tokens, kMostTokens);
  halve(options.max_slots);
  halve(options.max_tokens);
  halve(options.max_samples);
  options.max_verified_tokens = 0;
  return options;
}

}  // namespace

Overlap::Worker::Worker(Context& context, const DeviceModel& model, const BackendOptions& limits, const Tuning& tuning)
    : stream(context),
      layout(separate_layout(context.device(), model.plan(), limits, tuning)),
      executor(model, layout.largest(), tuning, stream.get()) {}

std::unique_ptr<Overlap> Overlap::make(Context& context, const DeviceModel& model, const BackendOptions& options,
                                       const Tuning& tuning) {
  if (std::getenv("HW_TRY_SPLIT") == nullptr || context.device().kernel_set != KernelSet::kHopper) return nullptr;
  const std::span<Context* const> halves = context.halves();
  if (halves.empty()) return nullptr;
  fprintf(stderr, "halves: %d %d\n", halves[0]->device().multiprocessors, halves[1]->device().multiprocessors);
  // Tuned settings were measured on the whole GPU.
  return std::make_unique<Overlap>(halves, model, options, Tuning{.techniques = tuning.techniques});
}

Overlap::Overlap(std::span<Context* const> halves, const DeviceModel& model, const BackendOptions& options,
                 const Tuning& tuning)
    : limits_(halved(options)),
      workers_{Worker(*halves[0], model, limits_, tuning), Worker(*halves[1], model, limits_, tuning)},
      attended_(model.plan().blocks.size()) {
  for (Event& event : attended_) event = make_event();
}

std::optional<MicroBatches> Overlap::split(const Step& step) const {
  if (step.verifies || std::ssize(step.tokens) < std::atoi(std::getenv("HW_TRY_SPLIT"))) return std::nullopt;
  MicroBatches batches = split_step(step);
  if (!batches.fit(limits_)) return std::nullopt;
  return batches;
}

void Overlap::enqueue(const std::array<Pass, 2>& passes, bool share_prompt, Stream stream) const {
  // An event keeps the kernels on its two sides from overlapping, so only layers that need one get one.
  std::size_t ordered_layers = share_prompt ? attended_.size() : 1;
  if (const char* order = std::getenv("HW_TRY_ORDER"); order != nullptr && *order != 0 && !share_prompt)
    ordered_layers = std::atoi(order);
  record(started_, stream);
  for (std::size_t batch = 0; batch < workers_.size(); ++batch) {
    const Worker& worker = workers_[batch];
    const Stream own = worker.stream.get();
    wait_for(started_, own);
    std::size_t layer = 0;
    worker.executor.lower(passes[batch], [&](const Launch& launch) {
      const bool is_ordered = std::holds_alternative<AttentionLaunch>(launch.work) && layer < ordered_layers;
      if (is_ordered && batch == 1) wait_for(attended_[layer++], own);
      worker.executor.launch(launch);
      if (is_ordered && batch == 0) record(attended_[layer++], own);
    });
    record(worker.ended, own);
    wait_for(worker.ended, stream);
  }
}

}  // namespace halfweight::gpu
