#include "backend/gpu/layer/scratch_pool.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backend/gpu/tuning/table.h"

namespace halfweight::gpu {
namespace {

/// Scratch memory is sized for a power of two of tokens, and for at least this many.
constexpr int kLeastTokens = 16;
/// No spare is made for more tokens: it would waste too much memory in a program that never captures a graph.
constexpr int kMaxSpareTokens = 128;
/// A long input is multiplied in slices. At these lengths arithmetic bounds a GEMM, so that slicing costs little speed.
constexpr int kShortestSlice = 128;
constexpr int kLongestSlice = 1024;
constexpr unsigned kSliceOutputs = 1U << 24U;

int power_for(int tokens) { return static_cast<int>(std::bit_ceil<unsigned>(std::max(tokens, kLeastTokens))); }

}  // namespace

int ScratchPool::max_tokens(const PackedMatrix& matrix) {
  return std::clamp(static_cast<int>(std::bit_floor(kSliceOutputs / matrix.rows)), kShortestSlice, kLongestSlice);
}

void ScratchPool::add(const PackedMatrix& matrix) {
  const std::scoped_lock lock(mutex_);
  if (matrices_.empty()) tuning_ = load_tuning(context_.device());
  const Crossovers crossovers = tuning_.crossovers(context_.device(), matrix.shape(), /*has_epilogue=*/true);
  // The library's first use could otherwise come while a graph is captured.
  if (crossovers.path(max_tokens(matrix)) == Path::kExpand && Blas::available()) Blas::preload(context_);
  matrices_.insert(&matrix);
  ++added_;
  prepare_spare(kLeastTokens);
}

void ScratchPool::remove(const PackedMatrix& matrix) noexcept {
  const std::scoped_lock lock(mutex_);
  // Waits on events, not on streams or the device: a garbage collector can get here while a stream is being captured.
  for (const auto& [id, own] : streams_) cudaEventSynchronize(own.idle.get());
  matrices_.erase(&matrix);
  if (!matrices_.empty()) return;
  streams_.clear();
  spares_.clear();
}

void ScratchPool::run(const std::shared_ptr<const PackedMatrix>& matrix, int tokens, cudaStream_t stream,
                      const std::function<void(const GemmRunner&, Stream)>& enqueue) {
  std::shared_ptr<Recording> recording;  // Outlives the lock, because dropping it can remove matrices.
  const std::scoped_lock lock(mutex_);
  if (const std::optional<Capture> capture = Capture::of(stream)) {
    recording = recording_of(*capture);
    recording->matrices.insert(matrix);
    return enqueue(*scratch_for(*recording, stream, power_for(tokens)).runner, {&context_, stream});
  }
  prepare_spare(power_for(tokens));
  const StreamScratch& own = scratch_of(stream, power_for(tokens));
  enqueue(*own.scratch.runner, {&context_, stream});
  check(cudaEventRecord(own.idle.get(), stream), "queuing a GEMM");
}

bool ScratchPool::serves(const Scratch& scratch, int tokens) const {
  return scratch.matrices == added_ && scratch.tokens >= tokens;
}

ScratchPool::Scratch ScratchPool::make_scratch(int tokens) const {
  std::vector<GemmUse> uses;
  uses.reserve(matrices_.size());
  for (const PackedMatrix* matrix : matrices_)
    uses.push_back({.matrix = matrix->shape(),
                    .max_tokens = std::min(tokens, max_tokens(*matrix)),
                    .has_epilogue = true,
                    .has_column_order = matrix->column_order.size() > 0});
  return {.runner = std::make_unique<GemmRunner>(context_, uses, tuning_), .matrices = added_, .tokens = tokens};
}

void ScratchPool::prepare_spare(int tokens) {
  if (tokens <= kMaxSpareTokens && !serves(spares_[tokens], tokens)) spares_[tokens] = make_scratch(tokens);
}

ScratchPool::StreamScratch& ScratchPool::scratch_of(cudaStream_t stream, int tokens) {
#ifdef HALFWEIGHT_HIP  // Streams have no ids before ROCm 7.1. Those that share a handle take turns.
  StreamScratch& own = streams_[reinterpret_cast<std::uintptr_t>(stream)];
  check(cudaStreamWaitEvent(stream, own.idle.get()), "queuing a GEMM");
#else
  unsigned long long id = 0;
  check(cudaStreamGetId(stream, &id), "looking at a stream");
  StreamScratch& own = streams_[id];
#endif
  if (!serves(own.scratch, tokens)) {
    check(cudaEventSynchronize(own.idle.get()), "running kernels");
    own.scratch = {};
    own.scratch = make_scratch(tokens);
  }
  return own;
}

std::shared_ptr<ScratchPool::Recording> ScratchPool::recording_of(const Capture& capture) {
  if (auto known = recordings_[capture.id].lock()) return known;
  std::erase_if(recordings_, [](const auto& entry) { return entry.second.expired(); });
  auto recording = std::make_shared<Recording>();
  capture.keep(recording);
  recordings_[capture.id] = recording;
  return recording;
}

const ScratchPool::Scratch& ScratchPool::scratch_for(Recording& recording, cudaStream_t stream, int tokens) {
  std::vector<Scratch>& owned = recording.scratch[stream];
  if (owned.empty() || !serves(owned.back(), tokens)) {
    Scratch& spare = spares_[tokens];
    owned.push_back(serves(spare, tokens) ? std::exchange(spare, {}) : make_scratch(tokens));
  }
  return owned.back();
}

}  // namespace halfweight::gpu
