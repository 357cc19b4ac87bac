// Pruning's kernels. They are ordinary launches: each starts when the one before it has ended.
#pragma once

#include <cstdint>

#include "backend/gpu/runtime/cuda.h"
#include "backend/pruning_rules.h"
#include "backend/tap.h"

namespace halfweight::gpu {

/// Adds each channel's sum of squares to `sums`, on the input's stream.
void launch_squares(const TapInput& input, int columns, double* sums);

/// to[i] = scale * from[count - 1 - i].
void launch_reverse(const float* from, std::int64_t count, float scale, float* to, cudaStream_t stream);

/// Adds the band's keys to a `pruning::Histogram`.
void launch_count(const pruning::Band& band, unsigned long long* histogram, cudaStream_t stream);
/// Appends the ranks of the band's weights in `bucket` to the `*size` that `ranks` has.
void launch_gather(const pruning::Band& band, int bucket, pruning::Rank* ranks, unsigned long long* size,
                   cudaStream_t stream);
void launch_sweep(const pruning::Band& band, const pruning::Choice& choice, cudaStream_t stream);

}  // namespace halfweight::gpu
