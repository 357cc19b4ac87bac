// Measures the memory's bandwidth, with a kernel that only reads.
#include <algorithm>
#include <cmath>

#include "backend/gpu/measure/workload.h"

#include "backend/timing.h"
#include "base/clock.h"

namespace halfweight::gpu {
namespace {

constexpr std::size_t kBytes = std::size_t{1} << 30U;
constexpr int kThreads = 512;
constexpr int kBlocksPerSm = 4;
/// For a while after a large allocation is freed, the driver scrubs it and takes a steady 15% of the bandwidth. So two
/// rounds must agree, and come near the memory's nominal rate, of which an idle H100 reaches 92%.
constexpr double kAgreement = 0.01;
constexpr double kLeastShareOfNominal = 0.87;
constexpr double kMostSeconds = 1.5;

__global__ void read_all(uint4* data, std::size_t count) {
  unsigned bits = 0;
#pragma unroll 8
  for (std::size_t i = (blockIdx.x * kThreads) + threadIdx.x; i < count; i += std::size_t{gridDim.x} * kThreads) {
    const uint4 value = __ldcs(data + i);
    bits |= value.x | value.y | value.z | value.w;
  }
  if (bits != 0) data->x = bits;  // Never true of the zeroed buffer, but it keeps the loads.
}

double nominal_bandwidth(int ordinal) {
  int kilohertz = 0;
  int bits = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, ordinal), "reading its properties");
  check(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, ordinal), "reading its properties");
  return 2e3 * kilohertz * bits / 8;  // Two transfers a cycle.
}

}  // namespace

double measure_bandwidth() {
  Context& context = Context::of(kDefaultGpu);
  const DeviceScope scope(context);
  const OwnedStream stream{context};
  const DeviceBuffer<uint4> data(kBytes / sizeof(uint4));
  const int blocks = context.device().multiprocessors * kBlocksPerSm;
  const auto read = [&](int) { read_all<<<blocks, kThreads, 0, stream.get()>>>(data.data(), data.size()); };
  const double plausible = kLeastShareOfNominal * nominal_bandwidth(context.ordinal());
  const auto start = Clock::now();
  double best = 0;
  for (bool settled = false; !settled && seconds_since(start) < kMostSeconds;) {
    const double rate = 1e6 * kBytes / time_calls(4, stream.get(), read);
    settled = rate >= plausible && std::abs(rate - best) <= kAgreement * best;
    best = std::max(best, rate);
  }
  return best;
}

}  // namespace halfweight::gpu
