#include "backend/gpu/kernels/sync/barrier.cuh"
#include "backend/gpu/kernels/sync/mailbox.cuh"
#include "gpu/stuck_kernels.h"

namespace halfweight::test {
namespace {

__global__ void await_message(float* box) { *box = gpu::receive_exact(box); }

__global__ void await_arrivals(int arrivals) {
  __shared__ gpu::u64 barrier;
  gpu::init_barrier(gpu::shared_address(&barrier), arrivals);
  gpu::await_phase<true>(gpu::shared_address(&barrier), 0);
}

constexpr gpu::Grid kOneThread{.threads = 1};

}  // namespace

void launch_stuck_on_mailbox(float* empty_box, gpu::Stream stream) {
  gpu::launch<await_message>(kOneThread, stream, empty_box);
}

void launch_stuck_on_barrier(gpu::Stream stream) { gpu::launch<await_arrivals>(kOneThread, stream, 1); }

}  // namespace halfweight::test
