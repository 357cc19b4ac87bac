// Writes a request's history for the sampler's penalties and biases. A thread takes one entry.
#include "backend/gpu/kernels/sampling/device_sampler.h"

namespace halfweight::gpu {
namespace {

__global__ void write_tallies(const __grid_constant__ TallyUpdate update) {
  const Token token = update.tokens[threadIdx.x];
  update.tally_row[token] = update.tallies[threadIdx.x];
  update.bias_row[token] = update.biases[threadIdx.x];
}

}  // namespace

void launch_tally_update(const TallyUpdate& update, int count, Stream stream) {
  write_tallies<<<1, count, 0, stream>>>(update);
  check(cudaGetLastError(), "writing a request's history");
}

}  // namespace halfweight::gpu
