#include "backend/gpu/exec/executor.h"

#include <algorithm>
#include <utility>

namespace halfweight::gpu {
namespace {

template <typename T>
DeviceBuffer<T> rows_of(int rows, int columns) {
  return DeviceBuffer<T>(static_cast<std::size_t>(rows) * pitch_of(columns));
}

}  // namespace

Executor::Executor(Plan plan, Weights weights, const StepShape& largest, const Tuning& tuning, Stream stream)
    : stream_(stream),
      plan_(std::move(plan)),
      cache_layout_(head_shape(plan_).cache_layout()),
      unified_softmax_(tuning.techniques.unified_softmax),
      weights_(std::move(weights)),
      runner_(*stream.context, gemm_uses(plan_, weights_, largest), tuning),
      residual_(rows_of<float>(largest.rows, plan_.hidden_size)),
      normed_(rows_of<Half>(std::max(largest.rows, largest.samples),
                            std::max(plan_.hidden_size, plan_.head ? plan_.matrices[plan_.head->matrix].columns : 0))),
      intermediate_(rows_of<Half>(largest.rows, plan_.max_columns())),
      queries_(rows_of<Half>(largest.rows * plan_.heads, plan_.head_dim)),
      attention_mailboxes_(make_mailboxes(head_shape(plan_).mailbox_floats(largest.decode_items))),
      logits_(rows_of<float>(plan_.head ? largest.samples : 0, plan_.vocab_size)),
      arena_(largest.persistent ? kArenaBytes : 0) {}

Footprint Executor::footprint() const {
  Footprint footprint{.page_bytes = cache_layout_.page_values() * plan_.cache_channel_bytes()};
  for (const LoadedNorm& norm : weights_.norms) footprint.weight_bytes += norm.weight.bytes() + norm.bias.bytes();
  footprint.step_weight_bytes = footprint.weight_bytes;
  for (const LoadedMatrix& matrix : weights_.matrices) {
    footprint.weight_bytes += matrix.bytes();
    footprint.step_weight_bytes += footprint.matrix_bytes.emplace_back(matrix.table.size() == 0 ? matrix.bytes() : 0);
  }
  return footprint;
}

void Executor::allocate_cache(int pages) {
  cache_pages_ = pages;
  cache_ = DeviceBuffer<Half>(cache_layout_.page_values() * pages * plan_.blocks.size());
}

bool Executor::enqueue(const Pass& pass) const {
  const Workspace workspace{.residual = residual_.data(),
                            .normed = normed_.data(),
                            .intermediate = intermediate_.data(),
                            .partials = runner_.partials(),
                            .queries = queries_.data(),
                            .attention_mailboxes = attention_mailboxes_.data(),
                            .fallbacks = fallbacks_.data(),
                            .logits = logits_.data(),
                            .cache = cache_.data(),
                            .cache_pages = cache_pages_,
                            .unified_softmax = unified_softmax_};
  std::vector<Launch> launches = lower(plan_, weights_, runner_.planner(), workspace, pass);
  if (!pass.shape.persistent) {
    for (const Launch& each : launches) launch(each);
    return false;
  }
  bool fused = false;
  for (const FusedLaunch& each : fuse(std::move(launches), kernel_for(plan_), stream_.device(), arena_.data())) {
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
  if (launch.arena_bytes > 0)
    check(cudaMemsetAsync(arena_.data(), 0xFF, launch.arena_bytes, stream_), "starting a step");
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
