#include "backend/gpu/exec/expander.h"

#include <utility>

#include "backend/gpu/exec/grow.h"
#include "backend/gpu/kernels/gemm/expand.h"
#include "backend/gpu/kernels/gemm/flat_gemm.h"

namespace halfweight::gpu {
namespace {

constexpr const char* kExpanding = "expanding weights";

void launch_slab(const Slab& slab, std::byte* to, Stream stream) {
  if (slab.fp8_scales == nullptr) {
    launch_expand(*slab.matrix, slab.first_row, slab.rows, reinterpret_cast<Half*>(to), stream);
  } else {
    launch_expand_to_fp8(*slab.matrix, slab.fp8_scales, reinterpret_cast<std::uint8_t*>(to), stream);
  }
}

}  // namespace

Expander::Background::Background() {
  cudaStream_t handle = nullptr;
  check(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking), kExpanding);
  stream.reset(handle);
}

void Expander::reserve(std::size_t bytes, bool ahead) {
  grow(buffers_[0], bytes);
  if (ahead) grow(buffers_[1], bytes);
}

const std::byte* Expander::prepare(const Slab& slab, const Slab& next, Stream stream) {
  const Slab ahead = std::exchange(ahead_, {});
  if (background_ && ahead.matrix != nullptr) check(cudaStreamWaitEvent(stream, background_->done.get()), kExpanding);
  const std::size_t own = ahead == slab ? ahead_buffer_ : 0;
  if (ahead != slab) launch_slab(slab, buffers_[own].data(), stream);
  if (next.matrix != nullptr) {
    if (!background_) background_.emplace();
    const Stream background{stream.context, background_->stream.get()};
    // The last GEMM has to be done with the other buffer.
    check(cudaEventRecord(background_->may_start.get(), stream), kExpanding);
    check(cudaStreamWaitEvent(background, background_->may_start.get()), kExpanding);
    launch_slab(next, buffers_[1 - own].data(), background);
    check(cudaEventRecord(background_->done.get(), background), kExpanding);
    ahead_ = next;
    ahead_buffer_ = 1 - own;
  }
  return buffers_[own].data();
}

}  // namespace halfweight::gpu
