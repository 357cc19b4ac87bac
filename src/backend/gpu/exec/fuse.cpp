#include "backend/gpu/exec/fuse.h"

#include <utility>

namespace halfweight::gpu {
namespace {

using persistent::Prologue;
using persistent::Task;

/// The prologue that a launch can become, if any.
Prologue prologue_of(const Launch* launch) {
  if (launch == nullptr) return Prologue::kNone;
  if (std::holds_alternative<NormLaunch>(launch->work)) return Prologue::kNorm;
  const auto* const attention = std::get_if<AttentionLaunch>(&launch->work);
  if (attention == nullptr) return Prologue::kNone;
  const AttentionArguments& args = attention->args;
  return persistent::attends(args.cache_type, args.unified_softmax, args.norms_span_heads) ? Prologue::kAttention
                                                                                           : Prologue::kNone;
}

/// The partial sums that a norm or attention reads.
PartialSums& input_of(Launch& launch) {
  auto* const norm = std::get_if<NormLaunch>(&launch.work);
  return norm != nullptr ? norm->args.addend : std::get<AttentionLaunch>(launch.work).args.qkv;
}

/// Only bfloat16 has the range for values that have not been scaled.
bool can_defer_scale(const NormArguments& norm) {
  return norm.dtype == DType::kBFloat16 && norm.weight != nullptr && norm.bias == nullptr && !norm.replaces_residual;
}

struct Fusion {
  const persistent::ModelKernel& kernel;
  const DeviceInfo& device;
  std::byte* arena;
  std::vector<FusedLaunch> fused;
  /// The kernel to which tasks are being added, if it has arguments.
  PersistentLaunch open;
  /// A norm or attention that is held back, since it becomes a prologue if the next launch becomes a task.
  const Launch* held = nullptr;
  /// Consecutive kernels take consecutive parts of the arena, so that the first of them can clear it for all. These are
  /// that kernel's index in `fused`, and the bytes that they have taken so far.
  std::size_t clearer = 0;
  std::size_t arena_bytes = 0;

  [[nodiscard]] Task& task(int index) const { return open.args->tasks[index]; }

  /// Ends the open kernel. A held launch follows it as a kernel of its own.
  void close() {
    if (open.args) {
      fused.emplace_back(std::exchange(open, {}));
      std::get<PersistentLaunch>(fused[clearer]).arena_bytes = arena_bytes;
    }
    if (held != nullptr) fused.emplace_back(*std::exchange(held, nullptr));
  }

  /// A task that has only its prologue so far: the held launch, or none.
  [[nodiscard]] Task start_task() const {
    Task started;
    if (held == nullptr) return started;
    started.prologue = prologue_of(held);
    started.prologue_stamp = held->stamp;
    if (const auto* norm = std::get_if<NormLaunch>(&held->work)) {
      started.norm = norm->args;
      started.across = kernel.norm_parts();
      started.down = norm->tokens;
    } else {
      const auto& [args, step] = std::get<AttentionLaunch>(held->work);
      std::construct_at(&started.attention, args);
      started.across = args.shape.teams();
      started.down = step.decode_items;
    }
    return started;
  }

  /// If the launch is a GEMM that suits the kernel, makes it a task, and points `next` to its partial sums.
  bool try_add_task(const Launch& launch, Launch* next) {
    const auto* const gemm = std::get_if<Gemm>(&launch.work);
    if (gemm == nullptr || !kPersistentTile.makes(gemm->schedule) || !kernel.takes(device, *gemm->matrix)) return false;
    const auto& [matrix, x, tokens, schedule, epilogue, expanded_next] = *gemm;
    if (matrix->column_order.size() > 0 && tokens > persistent::kMaxReorderedTokens) return false;
    // A GEMM whose partial sums go to any other kernel, as the head's do, is launched by itself.
    const Prologue reader = epilogue.out == nullptr ? prologue_of(next) : Prologue::kNone;
    if (epilogue.out == nullptr && next != nullptr && reader == Prologue::kNone) return false;

    // This bounds what the task takes from the arena: an epilogue's mailboxes are smaller than partial sums.
    const Task started = start_task();
    const std::size_t bytes = (sizeof(float) * (schedule.floats() + started.sum_floats())) +
                              (sizeof(Half) * tokens * matrix->columns) + (std::size_t{3} * kLineBytes);
    if (bytes > kArenaBytes) return false;
    const bool arena_is_full = arena_bytes + bytes > kArenaBytes;
    if (!open.args || open.args->count == persistent::kMaxTasks || arena_is_full) {
      close();  // A kernel's first task has no prologue.
      if (arena_is_full) arena_bytes = 0;
      if (arena_bytes == 0) clearer = fused.size();
      open = {.args = std::make_unique<persistent::Arguments>(), .mean_tile = matrix->mean_tile()};
    }

    const int index = open.args->count++;
    Task& added = task(index) = start_task();
    held = nullptr;
    added.gemm = flat::work_for(*matrix, {.tokens = tokens, .schedule = schedule, .epilogue = epilogue});
    added.codec = index_of(matrix->codec);
    added.x = x;
    added.columns = matrix->columns;
    added.column_order = matrix->column_order.data();
    added.gemm_stamp = launch.stamp;
    if (index > 0) place_input(index);
    if (epilogue.out == nullptr) added.gemm.schedule.chunk_tokens = tokens;  // That leaves less of the arena to clear.
    place_sums(index, reader);
    if (reader != Prologue::kNone) {
      PartialSums& sums = input_of(*next);
      sums.data = added.gemm.partials, sums.schedule = added.gemm.schedule, sums.tag = added.gemm.tag;
    }
    return true;
  }

  /// Gives the task an x of its own, which starts empty, and has its prologue or the last epilogue write there.
  void place_input(int index) {
    Task& added = task(index);
    Half* const x = take<Half>(static_cast<std::size_t>(added.gemm.tokens) * added.columns);
    added.x = x;
    if (added.prologue == Prologue::kNorm) {
      added.norm.out = x;
      added.sums = take<float>(added.sum_floats());
      added.defers_scale = can_defer_scale(added.norm);
    }
    if (added.prologue == Prologue::kAttention) added.attention.out = x;
    if (added.prologue == Prologue::kNone) task(index - 1).gemm.epilogue.out = x;
  }

  /// Finds memory and a tag for the task's partial sums. They reuse an earlier task's memory, with the other tag, under
  /// the two conditions of sync/mailbox.cuh. The same threads must write and read each word. And a whole GEMM must lie
  /// between the two, since only its results depend on everything that the earlier task's readers have read.
  void place_sums(int index, Prologue reader) {
    flat::Work& work = task(index).gemm;
    const bool has_epilogue = work.epilogue.out != nullptr;
    const auto is_alike = [&](int earlier) {
      const flat::Work& other = task(earlier).gemm;
      return (other.epilogue.out != nullptr) == has_epilogue && other.schedule == work.schedule &&
             other.pitch == work.pitch && task(earlier + 1).prologue == reader;
    };
    int lender = index - 1;
    while (lender >= 0 && !is_alike(lender)) --lender;
    if (lender >= 0 && lender < index - 1) {
      const flat::Work& other = task(lender).gemm;
      work.partials = other.partials;
      work.mailboxes = other.mailboxes;
      work.tag = other.tag ^ 1U;
    } else if (has_epilogue) {
      work.mailboxes = take<float>(work.schedule.mailbox_floats());
    } else {
      work.partials = take<float>(work.schedule.floats());
    }
  }

  template <typename T>
  T* take(std::size_t count) {
    T* const taken = reinterpret_cast<T*>(arena + arena_bytes);
    arena_bytes += round_up<std::size_t>(count * sizeof(T), kLineBytes);
    return taken;
  }
};

}  // namespace

std::vector<FusedLaunch> fuse(std::vector<Launch> launches, const persistent::ModelKernel& kernel,
                              const DeviceInfo& device, std::byte* arena) {
  Fusion fusion{kernel, device, arena};
  for (std::size_t i = 0; i < launches.size(); ++i) {
    if (fusion.try_add_task(launches[i], i + 1 < launches.size() ? &launches[i + 1] : nullptr)) continue;
    const bool is_prologue = prologue_of(&launches[i]) != Prologue::kNone;
    if (!is_prologue || fusion.held != nullptr) fusion.close();
    if (is_prologue) {
      fusion.held = &launches[i];
    } else {
      fusion.fused.emplace_back(launches[i]);
    }
  }
  fusion.close();
  return std::move(fusion.fused);
}

}  // namespace halfweight::gpu
