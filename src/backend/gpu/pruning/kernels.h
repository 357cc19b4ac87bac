// Pruning's kernels. They are ordinary launches: each starts when the one before it has ended.
#pragma once

#include <cstdint>

#include "backend/calibration.h"
#include "backend/gpu/runtime/cuda.h"
#include "backend/pruning_admm.h"
#include "backend/pruning_gptq.h"
#include "backend/pruning_rules.h"

namespace halfweight::gpu {

/// Adds each channel's sum of squares to `sums`, on the input's stream.
void launch_squares(const GpuTapInput& input, int columns, double* sums);

/// Writes the input's values as floats, without padding, on the input's stream.
void launch_widen(const GpuTapInput& input, int columns, float* to);

/// to[i] += scale * from[i].
void launch_add(const float* from, std::int64_t count, float scale, float* to, cudaStream_t stream);

/// to[i] = scale * from[count - 1 - i].
void launch_reverse(const float* from, std::int64_t count, float scale, float* to, cudaStream_t stream);

/// Fills the square matrix `to` with `pruning::reordered_sum` of `sums`.
void launch_reorder(const float* sums, std::int64_t size, const std::int32_t* order, float* to, cudaStream_t stream);

/// Adds the ranks of `size` keys, whose positions are their indices, to a `pruning::Histogram` of `range`.
void launch_count(const pruning::Key* keys, std::int64_t size, pruning::RankRange range, unsigned long long* histogram,
                  cudaStream_t stream);

/// Writes the key of each of the band's weights at its position.
void launch_score(const pruning::Band& band, pruning::Key* keys, cudaStream_t stream);
void launch_sweep(const pruning::Band& band, const pruning::Choice& choice, cudaStream_t stream);
void launch_round(const pruning::Band& band, const pruning::Grids& grids, cudaStream_t stream);

void launch_admm(const pruning::AdmmState& state, pruning::AdmmPass pass, const pruning::Choice& choice,
                 cudaStream_t stream);

}  // namespace halfweight::gpu
