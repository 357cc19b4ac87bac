#include "backend/gpu/exec/fuse.h"

#include <algorithm>
#include <utility>

#include "backend/gpu/runtime/context.h"
#include "base/text.h"

namespace halfweight::gpu {
namespace {

int slices_of(int hidden_size) { return ceil_div(pitch_of(hidden_size), persistent::kSliceChannels); }

/// Only bfloat16 has the range for values that have not been scaled.
bool can_defer_scale(const NormArguments& norm) {
  return norm.dtype == DType::kBFloat16 && norm.weight != nullptr && norm.bias == nullptr && !norm.replaces_residual;
}

/// Calls `body(persistent::Kernel<T, D>{})`.
template <typename Body>
void with_kernel(const Sequencer::Model& model, const Body& body) {
  if constexpr (is_built(KernelSet::kHopper)) {
    const auto with_size = [&]<DType T>() {
      model.heads.padded_dim() == 64 ? body(persistent::Kernel<T, 64>{}) : body(persistent::Kernel<T, 128>{});
    };
    model.dtype == DType::kBFloat16 ? with_size.template operator()<DType::kBFloat16>()
                                    : with_size.template operator()<DType::kFloat16>();
  }
}

}  // namespace

bool Sequencer::has_kernel(const Model& model) {
  return current_kernel_set() == KernelSet::kHopper && model.heads.padded_dim() <= 128;
}

std::string Sequencer::obstacle(const Model& model, cudaStream_t stream) {
  // The slices of a norm wait for each other, so each needs a block of its own.
  if (slices_of(model.hidden_size) > device_info().multiprocessors) {
    return text("a hidden size of ", model.hidden_size, " needs ", slices_of(model.hidden_size),
                " multiprocessors, and the GPU has ", device_info().multiprocessors);
  }
  // A context may have fewer SMs than its device reports. It then refuses even a chain without links.
  try {
    with_kernel(model, [&](auto kernel) { kernel.launch(*std::make_unique<persistent::Arguments>(), 0, stream); });
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

Sequencer::Sequencer(const Model& model, const StepShape& shape, const GemmRunner& runner, std::byte* arena,
                     cudaStream_t stream)
    : model_(model), shape_(shape), runner_(&runner), arena_(arena), stream_(stream) {
  if (arena != nullptr && shape.persistent) chain_ = std::make_unique<persistent::Arguments>();
}

void Sequencer::norm(const NormArguments& args, int tokens, std::uint64_t* stamp) {
  next_.prologue = persistent::Prologue::kNorm;
  next_.norm = args;
  next_.across = slices_of(args.hidden_size);
  next_.down = tokens;
  next_.prologue_stamp = stamp;
}

void Sequencer::attention(const AttentionArguments& args, std::uint64_t* stamp) {
  next_.prologue = persistent::Prologue::kAttention;
  std::construct_at(&next_.attention, args);
  next_.across = args.shape.teams();
  next_.down = shape_.decode_items;
  next_.prologue_stamp = stamp;
}

PartialSums Sequencer::multiply(const PackedMatrix& matrix, const Half* x, int tokens, const Epilogue& epilogue,
                                persistent::Prologue reader, std::uint64_t* stamp) {
  bool suits = false;
  if (chain_) with_kernel(model_, [&](auto kernel) { suits = kernel.takes(matrix); });
  if (const auto problem = suits ? runner_->for_chain(matrix, x, tokens, epilogue) : std::nullopt) {
    const flat::Work work = flat::work_for(matrix, *problem);
    // Mailboxes take less than the partial sums would.
    const std::size_t bytes = (sizeof(float) * (work.schedule.floats() + next_.sum_floats(next_.down))) +
                              (sizeof(Half) * tokens * matrix.columns) + (std::size_t{3} * kLineBytes);
    if (bytes <= kArenaBytes) {
      if (chain_->count == 0 || chain_->count == persistent::kMaxTasks || taken_ + bytes > kArenaBytes) flush();
      return join(matrix, x, work, reader, stamp);
    }
  }
  flush();
  mark(stamp);
  if (epilogue.out == nullptr) return runner_->multiply(matrix, x, tokens, stream_);
  runner_->multiply(matrix, x, tokens, epilogue, stream_);
  return {};
}

PartialSums Sequencer::join(const PackedMatrix& matrix, const Half* x, const flat::Work& work,
                            persistent::Prologue reader, std::uint64_t* stamp) {
  const int index = chain_->count++;
  persistent::Task& task = chain_->tasks[index] = std::exchange(next_, {});
  task.gemm = work;
  task.codec = index_of(matrix.codec);
  task.x = x;
  task.columns = matrix.columns;
  task.gemm_stamp = stamp;
  if (index == 0) mean_tile_ = matrix.mean_tile();
  if (index > 0) {
    Half* const own = take<Half>(static_cast<std::size_t>(work.tokens) * matrix.columns);
    task.x = own;
    if (task.prologue == persistent::Prologue::kNorm) {
      task.norm.out = own;
      task.sums = take<float>(task.sum_floats(task.down));
      task.defers_scale = can_defer_scale(task.norm);
    }
    if (task.prologue == persistent::Prologue::kAttention) task.attention.out = own;
    if (task.prologue == persistent::Prologue::kNone) chain_->tasks[index - 1].gemm.epilogue.out = own;
  }
  if (work.epilogue.out == nullptr) task.gemm.schedule.chunk_tokens = work.tokens;  // Less to clear.
  place_sums(index, reader);
  if (work.epilogue.out != nullptr) return {};
  return {.data = task.gemm.partials, .schedule = task.gemm.schedule, .pitch = work.pitch, .tag = task.gemm.tag};
}

// A link takes over the place of an earlier one, with the other tag, under the two conditions of ptx/mailbox.cuh. The
// same threads must write and read each word. And a whole product must lie between them, since only its results depend
// on everything that the earlier link's readers have read.
void Sequencer::place_sums(int index, persistent::Prologue reader) {
  flat::Work& work = chain_->tasks[index].gemm;
  const bool has_epilogue = work.epilogue.out != nullptr;
  const auto is_alike = [&](int earlier) {
    const flat::Work& other = chain_->tasks[earlier].gemm;
    return (other.epilogue.out != nullptr) == has_epilogue && other.schedule == work.schedule &&
           other.pitch == work.pitch && chain_->tasks[earlier + 1].prologue == reader;
  };
  int lender = index - 1;
  while (lender >= 0 && !is_alike(lender)) --lender;
  if (lender >= 0 && lender < index - 1) {
    const flat::Work& other = chain_->tasks[lender].gemm;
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
T* Sequencer::take(std::size_t count) {
  return reinterpret_cast<T*>(arena_ +
                              std::exchange(taken_, taken_ + round_up<std::size_t>(count * sizeof(T), kLineBytes)));
}

void Sequencer::flush() {
  if (chain_ && chain_->count > 0) {
    if (taken_ > 0) check(cudaMemsetAsync(arena_, 0xFF, std::exchange(taken_, 0), stream_), "starting a step");
    with_kernel(model_, [&](auto kernel) { kernel.launch(*chain_, mean_tile_, stream_); });
    chain_->count = 0;
    has_chained_ = true;
  }
  launch_service(std::exchange(next_, {}));
}

void Sequencer::end_chains() {
  flush();
  chain_.reset();
}

void Sequencer::launch_service(const persistent::Task& task) const {
  mark(task.prologue_stamp);
  if (task.prologue == persistent::Prologue::kNorm) launch_norm(task.norm, task.down, stream_);
  if (task.prologue == persistent::Prologue::kAttention) {
    launch_decode_attention(task.attention, shape_, stream_);
    launch_prefill_attention(task.attention, shape_, stream_);
  }
}

void Sequencer::mark(std::uint64_t* stamp) const {
  if (stamp != nullptr) launch_stamp(stamp, stream_);
}

}  // namespace halfweight::gpu
