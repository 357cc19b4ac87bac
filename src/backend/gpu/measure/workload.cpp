#include "backend/gpu/measure/workload.h"

#include <array>

#include "backend/gpu/runtime/graph.h"
#include "backend/timing.h"

namespace halfweight::gpu {

double time_calls(int calls, Stream stream, const std::function<void(int)>& call) {
  const Graph graph(stream, [&] {
    for (int i = 0; i < calls; ++i) call(i);
  });
  const Event begin = make_event(cudaEventDefault);
  const Event end = make_event(cudaEventDefault);
  std::array<float, 5> milliseconds{};
  for (float& elapsed : milliseconds) {
    graph.launch(stream);  // The timed replay is queued while this one runs, so that its launch is not counted.
    check(cudaEventRecord(begin.get(), stream), "timing");
    graph.launch(stream);
    check(cudaEventRecord(end.get(), stream), "timing");
    synchronize(stream);
    check(cudaEventElapsedTime(&elapsed, begin.get(), end.get()), "timing");
  }
  std::ranges::sort(milliseconds);
  return 1000.0 * milliseconds[milliseconds.size() / 2] / calls;
}

std::int64_t peak_bytes() { return Context::of(kDefaultGpu).allocator().peak_bytes(); }
void reset_peak_bytes() { Context::of(kDefaultGpu).allocator().reset_peak_bytes(); }

}  // namespace halfweight::gpu
