#include "backend/gpu/exec/executor.h"

#include <algorithm>
#include <utility>

namespace halfweight::gpu {

Executor::Executor(Plan plan, Weights weights, const StepShape& largest, const Tuning& tuning, Stream stream)
    : stream_(stream),
      plan_(std::move(plan)),
      weights_(std::move(weights)),
      runner_(*stream.context, gemm_uses(plan_, weights_, largest), tuning) {
  const auto area = [](std::size_t rows, int columns) { return rows * pitch_of(columns); };
  const int widest_input = std::max(plan_.hidden_size, plan_.head ? plan_.matrices[plan_.head->matrix].columns : 0);
  workspace_.residual = allocate<float>(area(largest.rows, plan_.hidden_size));
  workspace_.normed = allocate<Half>(area(std::max(largest.rows, largest.samples), widest_input));
  workspace_.intermediate = allocate<Half>(area(largest.rows, plan_.max_columns()));
  workspace_.partials = runner_.partials();
  workspace_.queries = allocate<Half>(area(largest.rows, plan_.head_dim) * plan_.heads);
  attention_mailboxes_ = make_mailboxes(head_shape(plan_).mailbox_floats(largest.decode_items));
  workspace_.attention_mailboxes = attention_mailboxes_.data();
  workspace_.fallbacks = allocate<unsigned long long>(1);
  workspace_.logits = allocate<float>(area(plan_.head ? largest.samples : 0, plan_.vocab_size));
  workspace_.unified_softmax = tuning.techniques.unified_softmax;
  if (largest.persistent) arena_ = allocate<std::byte>(kArenaBytes);
}

Footprint Executor::footprint() const {
  Footprint footprint{.page_bytes = head_shape(plan_).cache_layout().page_values() * plan_.cache_channel_bytes()};
  for (const LoadedNorm& norm : weights_.norms) footprint.weight_bytes += norm.weight.bytes() + norm.bias.bytes();
  footprint.step_weight_bytes = footprint.weight_bytes;
  for (const LoadedMatrix& matrix : weights_.matrices) {
    footprint.weight_bytes += matrix.bytes();
    footprint.step_weight_bytes += footprint.matrix_bytes.emplace_back(matrix.table.size() == 0 ? matrix.bytes() : 0);
  }
  return footprint;
}

void Executor::allocate_cache(int pages) {
  workspace_.cache_pages = pages;
  workspace_.cache = allocate<Half>(head_shape(plan_).cache_layout().page_values() * pages * plan_.blocks.size());
}

bool Executor::enqueue(const Pass& pass) const {
  if (!pass.shape.persistent) {
    lower(plan_, weights_, runner_.planner(), workspace_, pass, [this](const Launch& each) { launch(each); });
    return false;
  }
  std::vector<Launch> launches;
  lower(plan_, weights_, runner_.planner(), workspace_, pass, [&](const Launch& each) { launches.push_back(each); });
  bool fused = false;
  for (const FusedLaunch& each : fuse(std::move(launches), kernel_for(plan_), stream_.device(), arena_)) {
    std::visit([this](const auto& either) { launch(either); }, each);
    fused = fused || std::holds_alternative<PersistentLaunch>(each);
  }
  return fused;
}

void Executor::launch(const Launch& launch) const {
  if (launch.stamp != nullptr) launch_stamp(launch.stamp, stream_);
  std::visit([this](const auto& work) { run(work); }, launch.work);
}

void Executor::launch(const PersistentLaunch& launch) const {
  if (launch.arena_bytes > 0) check(cudaMemsetAsync(arena_, 0xFF, launch.arena_bytes, stream_), "starting a step");
  kernel_for(plan_).launch(*launch.args, launch.mean_tile, stream_);
}

int widest_window(const Plan& plan) {
  int widest = 0;
  for (const Block& block : plan.blocks) {
    if (block.attention.window == 0) return 0;
    widest = std::max(widest, block.attention.window);
  }
  return widest;
}

}  // namespace halfweight::gpu
