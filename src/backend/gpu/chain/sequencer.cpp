#include "backend/gpu/chain/sequencer.h"

#include <algorithm>
#include <utility>

#include "backend/gpu/runtime/device.h"
#include "base/text.h"

namespace halfweight::gpu {
namespace {

int slices_of(int hidden_size) { return ceil_div(pitch_of(hidden_size), chain::kSliceChannels); }

/// Only bfloat16 has the range for values that have not been scaled.
bool can_defer_scale(const NormArguments& norm) {
  return norm.dtype == DType::kBFloat16 && norm.weight != nullptr && norm.bias == nullptr && !norm.replaces_residual;
}

/// Calls `body(chain::Kernel<T, D>{})`.
template <typename Body>
void with_kernel(const Sequencer::Model& model, const Body& body) {
  if constexpr (is_built(Target::kHopper)) {
    const auto with_size = [&]<DType T>() {
      model.heads.padded_dim() == 64 ? body(chain::Kernel<T, 64>{}) : body(chain::Kernel<T, 128>{});
    };
    model.dtype == DType::kBFloat16 ? with_size.template operator()<DType::kBFloat16>()
                                    : with_size.template operator()<DType::kFloat16>();
  }
}

}  // namespace

bool Sequencer::has_kernel(const Model& model) {
  return current_target() == Target::kHopper && model.heads.padded_dim() <= 128;
}

std::string Sequencer::obstacle(const Model& model, cudaStream_t stream) {
  // The slices of a norm wait for each other, so each needs a block of its own.
  if (slices_of(model.hidden_size) > device_info().multiprocessors) {
    return text("a hidden size of ", model.hidden_size, " needs ", slices_of(model.hidden_size),
                " multiprocessors, and the GPU has ", device_info().multiprocessors);
  }
  // A context may have fewer SMs than its device reports. It then refuses even a chain without links.
  try {
    with_kernel(model, [&](auto kernel) { kernel.launch(*std::make_unique<chain::Arguments>(), 0, stream); });
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

Sequencer::Sequencer(const Model& model, const StepShape& shape, const Multiplier& multiplier, std::byte* arena,
                     cudaStream_t stream)
    : model_(model), shape_(shape), multiplier_(&multiplier), arena_(arena), stream_(stream) {
  if (arena != nullptr && shape.brief) chain_ = std::make_unique<chain::Arguments>();
}

void Sequencer::norm(const NormArguments& args, int tokens, std::uint64_t* stamp) {
  next_.service = chain::Service::kNorm;
  next_.norm = args;
  next_.across = slices_of(args.hidden_size);
  next_.down = tokens;
  next_.service_stamp = stamp;
}

void Sequencer::attention(const AttentionArguments& args, std::uint64_t* stamp) {
  next_.service = chain::Service::kAttention;
  std::construct_at(&next_.attention, args);
  next_.across = args.shape.teams();
  next_.down = shape_.decode_items;
  next_.service_stamp = stamp;
}

Product Sequencer::multiply(const PackedMatrix& matrix, const Half* x, int tokens, const Finish& finish,
                            chain::Service reader, std::uint64_t* stamp) {
  bool suits = false;
  if (chain_) with_kernel(model_, [&](auto kernel) { suits = kernel.takes(matrix); });
  if (const auto problem = suits ? multiplier_->for_chain(matrix, x, tokens, finish) : std::nullopt) {
    const flat::Work work = flat::work_for(matrix, *problem);
    // Mailboxes take less than the partial sums would.
    const std::size_t bytes = (sizeof(float) * (work.split.floats() + next_.sum_floats(next_.down))) +
                              (sizeof(Half) * tokens * matrix.columns) + (std::size_t{3} * kLineBytes);
    if (bytes <= kArenaBytes) {
      if (chain_->count == 0 || chain_->count == chain::kMaxLinks || taken_ + bytes > kArenaBytes) flush();
      return join(matrix, x, work, reader, stamp);
    }
  }
  flush();
  mark(stamp);
  if (finish.out == nullptr) return multiplier_->multiply(matrix, x, tokens, stream_);
  multiplier_->multiply(matrix, x, tokens, finish, stream_);
  return {};
}

Product Sequencer::join(const PackedMatrix& matrix, const Half* x, const flat::Work& work, chain::Service reader,
                        std::uint64_t* stamp) {
  const int index = chain_->count++;
  chain::Link& link = chain_->links[index] = std::exchange(next_, {});
  link.product = work;
  link.codec = index_of(matrix.codec);
  link.x = x;
  link.columns = matrix.columns;
  link.product_stamp = stamp;
  if (index == 0) mean_tile_ = matrix.mean_tile();
  if (index > 0) {
    Half* const own = take<Half>(static_cast<std::size_t>(work.tokens) * matrix.columns);
    link.x = own;
    if (link.service == chain::Service::kNorm) {
      link.norm.out = own;
      link.sums = take<float>(link.sum_floats(link.down));
      link.defers_scale = can_defer_scale(link.norm);
    }
    if (link.service == chain::Service::kAttention) link.attention.out = own;
    if (link.service == chain::Service::kNone) chain_->links[index - 1].product.finish.out = own;
  }
  if (work.finish.out == nullptr) link.product.split.chunk_tokens = work.tokens;  // Less to clear.
  place_sums(index, reader);
  if (work.finish.out != nullptr) return {};
  return {.data = link.product.partials, .split = link.product.split, .pitch = work.pitch, .tag = link.product.tag};
}

// A link takes over the place of an earlier one, with the other tag, under the two conditions of ptx/mailbox.cuh. The
// same threads must write and read each word. And a whole product must lie between them, since only its results depend
// on everything that the earlier link's readers have read.
void Sequencer::place_sums(int index, chain::Service reader) {
  flat::Work& work = chain_->links[index].product;
  const bool finished = work.finish.out != nullptr;
  const auto is_alike = [&](int earlier) {
    const flat::Work& other = chain_->links[earlier].product;
    return (other.finish.out != nullptr) == finished && other.split == work.split && other.pitch == work.pitch &&
           chain_->links[earlier + 1].service == reader;
  };
  int lender = index - 1;
  while (lender >= 0 && !is_alike(lender)) --lender;
  if (lender >= 0 && lender < index - 1) {
    const flat::Work& other = chain_->links[lender].product;
    work.partials = other.partials;
    work.mailboxes = other.mailboxes;
    work.tag = other.tag ^ 1U;
  } else if (finished) {
    work.mailboxes = take<float>(work.split.mailbox_floats());
  } else {
    work.partials = take<float>(work.split.floats());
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

void Sequencer::launch_service(const chain::Link& link) const {
  mark(link.service_stamp);
  if (link.service == chain::Service::kNorm) launch_norm(link.norm, link.down, stream_);
  if (link.service == chain::Service::kAttention) {
    launch_decode_attention(link.attention, shape_, stream_);
    launch_prefill_attention(link.attention, shape_, stream_);
  }
}

void Sequencer::mark(std::uint64_t* stamp) const {
  if (stamp != nullptr) launch_stamp(stamp, stream_);
}

}  // namespace halfweight::gpu
