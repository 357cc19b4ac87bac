#include "backend/gpu/exec/executor.h"

#include <algorithm>
#include <utility>

namespace halfweight::gpu {

Executor::Executor(const DeviceModel& model, const StepShape& largest, const Tuning& tuning, Stream stream)
    : stream_(stream),
      model_(model),
      runner_(*stream.context, gemm_uses(model.plan(), model.weights(), largest), tuning),
      fp8_runner_(stream.device()),
      experts_(stream.device(), mixture_shapes(model.plan()), largest.rows) {
  const Plan& plan = model.plan();
  for (MatrixId id = 0; const LoadedMatrix& matrix : model.weights().matrices) {
    const MatrixRole role = plan.matrices[id++].role;
    if (matrix.fp8) fp8_runner_.reserve(matrix.packed, *matrix.fp8, largest.rows, has_epilogue(role));
  }
  const auto area = [](std::size_t rows, int columns) { return rows * pitch_of(columns); };
  const int widest_input = std::max(plan.hidden_size, plan.head ? plan.matrices[plan.head->matrix].columns : 0);
  workspace_.residual = allocate<float>(area(largest.rows, plan.hidden_size));
  workspace_.normed = allocate<Half>(area(std::max(largest.rows, largest.samples), widest_input));
  workspace_.intermediate = allocate<Half>(area(largest.rows, plan.max_columns()));
  workspace_.partials = runner_.partials();
  workspace_.queries = allocate<Half>(area(largest.rows, plan.head_dim) * plan.heads);
  workspace_.attention_scratch = allocate<float>(head_shape(plan).scratch_floats(largest));
  attention_mailboxes_ = make_mailboxes(head_shape(plan).mailbox_floats(largest.decode_items));
  workspace_.attention_mailboxes = attention_mailboxes_.data();
  workspace_.fallbacks = allocate<unsigned long long>(1);
  workspace_.logits = allocate<float>(area(plan.head ? largest.samples : 0, plan.vocab_size));
  workspace_.experts = experts_.workspace();
  workspace_.cache_places = model.groups().places;
  workspace_.unified_softmax = tuning.techniques.unified_softmax;
  if (largest.persistent) arena_ = allocate<std::byte>(kArenaBytes);
}

void Executor::lower(const Pass& pass, const EmitLaunch& emit) const {
  Workspace workspace = workspace_;
  workspace.fp8 = &fp8_runner_;
  workspace.cache = model_.cache();
  workspace.cache_pages = model_.cache_pages();
  gpu::lower(model_.plan(), model_.weights(), runner_.planner(), workspace, pass, emit);
}

bool Executor::enqueue(const Pass& pass) const {
  if (!pass.shape.persistent) {
    lower(pass, [this](const Launch& each) { launch(each); });
    return false;
  }
  std::vector<Launch> launches;
  lower(pass, [&](const Launch& each) { launches.push_back(each); });
  bool fused = false;
  for (const FusedLaunch& each : fuse(std::move(launches), kernel_for(model_.plan()), stream_.device(), arena_)) {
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
  kernel_for(model_.plan()).launch(*launch.args, launch.mean_tile, stream_);
}

}  // namespace halfweight::gpu
