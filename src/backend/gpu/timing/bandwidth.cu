// The memory floor: a kernel that only reads.
#include "backend/gpu/gpu.h"
#include "backend/gpu/runtime/device.h"
#include "backend/gpu/timing/stopwatch.h"

namespace halfweight::gpu {
namespace {

constexpr std::size_t kBytes = std::size_t{1} << 30U;
constexpr int kThreads = 512;
constexpr int kBlocksPerSm = 4;

__global__ void read_all(uint4* data, std::size_t count) {
  unsigned bits = 0;
#pragma unroll 8
  for (std::size_t i = (blockIdx.x * kThreads) + threadIdx.x; i < count; i += std::size_t{gridDim.x} * kThreads) {
    const uint4 value = __ldcs(data + i);
    bits |= value.x | value.y | value.z | value.w;
  }
  if (bits != 0) data->x = bits;  // Never true of the zeroed buffer, but it keeps the loads.
}

}  // namespace

double measure_bandwidth() {
  const Stream stream = make_stream();
  const DeviceBuffer<uint4> data(kBytes / sizeof(uint4));
  const int blocks = device_info().multiprocessors * kBlocksPerSm;
  return 1e6 * kBytes / time_calls(4, stream.get(), [&](int) {
           read_all<<<blocks, kThreads, 0, stream.get()>>>(data.data(), data.size());
         });
}

}  // namespace halfweight::gpu
