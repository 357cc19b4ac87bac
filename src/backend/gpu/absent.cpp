// Stands in for the GPU back end in a build with neither CUDA nor HIP.
#include "backend/gpu/gpu.h"
#include "halfweight/error.h"

namespace halfweight::gpu {

std::string obstacle() {
  return "this build of halfweight has no GPU support; run `make install` or `pip install .` again on this machine, "
         "with nvcc on the PATH (AMD: the CMake option HALFWEIGHT_HIP=ON)";
}

std::unique_ptr<Backend> make_backend(const Plan& /*plan*/, const TensorSource& /*tensors*/,
                                      const BackendOptions& /*options*/, const Progress& /*progress*/) {
  throw Error(obstacle());
}

LinearReport time_linear(const Linear& /*linear*/, const TensorSource& /*tensors*/, DType /*dtype*/,
                         Storage /*storage*/, std::span<const int> /*batches*/, bool /*each_path*/) {
  throw Error(obstacle());
}

double measure_bandwidth() { throw Error(obstacle()); }

std::int64_t peak_bytes() { throw Error(obstacle()); }

void reset_peak_bytes() { throw Error(obstacle()); }

std::shared_ptr<const LinearLayer> make_layer(const DenseLinear& /*dense*/, Storage /*storage*/, void* /*stream*/) {
  throw Error(obstacle());
}

std::unique_ptr<pruning::Workbench> make_workbench() { throw Error(obstacle()); }

AttentionReport time_attention(std::span<const AttentionCase> /*cases*/, DType /*dtype*/, bool /*prefill*/,
                               const Progress& /*progress*/) {
  throw Error(obstacle());
}

TuneReport tune(const Model& /*model*/, Storage /*storage*/, const Progress& /*progress*/) { throw Error(obstacle()); }

}  // namespace halfweight::gpu
