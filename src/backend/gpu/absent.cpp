// Stands in for the GPU back end in a build with neither CUDA nor HIP.
#include "backend/gpu/gpu.h"
#include "backend/quantized_linear.h"
#include "backend/timing.h"
#include "halfweight/error.h"

namespace halfweight::gpu {

std::string obstacle(int /*ordinal*/) {
  return "this build of halfweight has no GPU support; run `make install` or `pip install .` again on this machine, "
         "with nvcc on the PATH (AMD: the CMake option HALFWEIGHT_HIP=ON)";
}

std::unique_ptr<ProfilingBackend> make_backend(const Plan&, const TensorSource&, const BackendOptions&, const Progress&,
                                               const Techniques&) {
  throw Error(obstacle());
}
std::unique_ptr<CalibrationRunner> make_runner(const Plan&, const TensorSource&, const BackendOptions&, int) {
  throw Error(obstacle());
}
std::shared_ptr<const LinearLayer> make_layer(const DenseLinear&, Storage, void*) { throw Error(obstacle()); }
std::shared_ptr<const LinearLayer> load_layer(const QuantizedLinear&, const TensorSource&, void*) {
  throw Error(obstacle());
}
std::unique_ptr<pruning::Workbench> make_workbench() { throw Error(obstacle()); }

LinearReport time_linear(const PlannedMatrix&, const TensorSource&, DType, std::span<const int>, bool) {
  throw Error(obstacle());
}
std::int64_t total_memory() { throw Error(obstacle()); }
double measure_bandwidth() { throw Error(obstacle()); }
AttentionReport time_attention(std::span<const AttentionCase>, DType, CacheType, bool, const Progress&) {
  throw Error(obstacle());
}
TuneReport tune(const Model&, const Progress&) { throw Error(obstacle()); }
std::int64_t peak_bytes() { throw Error(obstacle()); }
void reset_peak_bytes() { throw Error(obstacle()); }

}  // namespace halfweight::gpu
