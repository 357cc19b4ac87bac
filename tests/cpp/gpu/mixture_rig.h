// A mixture of experts with random weights, which runs from the norm before it to its result.
#pragma once

#include <numeric>

#include "backend/gpu/exec/experts.h"
#include "backend/gpu/exec/gemm_runner.h"
#include "format/samples.h"

namespace halfweight::test {

/// A stack of experts. Its rows are drawn from a small pool, so that large stacks are made quickly.
struct RandomStack {
  static constexpr int kPoolRows = 509;

  /// `rows` are those of one expert on the GPU, where gate and up rows alternate.
  RandomStack(int experts, int rows, int columns, Coding coding, bool has_bias, gpu::Stream stream)
      : padded_rows(round_up(rows, format::kTileRows)), columns(columns) {
    const double density = is_bitmap(coding.codec) || has_slots(coding.codec) ? 0.5 : 1;
    const Sample pool =
        suited_to(coding.codec, random_sample(kPoolRows, columns, coding.dtype, uniform(density), rows));
    values = pool.multiplied(coding);
    std::mt19937 random(columns);
    std::vector<Half> weights(static_cast<std::size_t>(experts) * padded_rows * columns);
    for (int row = 0; row < experts * padded_rows; ++row) {
      sources.push_back(static_cast<int>(random() % kPoolRows));
      std::copy_n(gpu::row_at(pool.weights.data(), sources.back(), columns), columns,
                  gpu::row_at(weights.data(), row, columns));
      if (has_bias) bias.push_back(std::normal_distribution<float>(0, 0.1F)(random));
    }
    loaded.packed = gpu::pack(gpu::upload(weights, stream).data(), experts * padded_rows, columns, coding.dtype,
                              coding.codec, stream);
    loaded.bias = gpu::upload(bias, stream);
  }

  struct Sum {
    double value = 0;
    /// How far float32 arithmetic on tensor cores may be from the value.
    double error = 0;
  };

  [[nodiscard]] Sum multiply(int expert, int row, const float* x) const {
    row += expert * padded_rows;
    const float* const weights = gpu::row_at(values.data(), sources[row], columns);
    double sum = bias.empty() ? 0 : bias[row];
    double size = std::abs(sum);
    for (int column = 0; column < columns; ++column) {
      const double term = double{weights[column]} * x[column];
      sum += term, size += std::abs(term);
    }
    return {sum, size * 0x1p-22 * (4 + (columns / 16.0))};
  }

  int padded_rows;
  int columns;
  /// The pool as a GEMM must use it, and which of its rows each row of the stack is.
  std::vector<float> values;
  std::vector<int> sources;
  std::vector<float> bias;
  gpu::LoadedMatrix loaded;
};

/// Queues a mixture's launches as the executor does. `norm` writes its input. Returns its result.
inline gpu::PartialSums launch_mixture(const gpu::Mixture& mixture, const gpu::MixtureInput& input,
                                       const gpu::NormArguments& norm, const gpu::ExpertMemory& memory,
                                       const gpu::GemmRunner& runner, gpu::Stream stream) {
  gpu::MixtureLaunches launches = gpu::lower_mixture(mixture, input, memory.workspace());
  if (launches.route_takes_norm) {
    launches.route.norm = norm;
  } else {
    gpu::launch_norm(norm, input.tokens, stream);
    launches.route.args.logits =
        runner.multiply(mixture.logits->packed, input.x, input.tokens, {.bias = mixture.logits->bias.data()}, stream);
  }
  gpu::launch_route(launches.route, stream);
  for (const gpu::GroupedGemm& gemm : {launches.up, launches.down}) gpu::launch_grouped(gemm, stream);
  if (launches.combine) gpu::launch_combine(*launches.combine, stream);
  return launches.result;
}

}  // namespace halfweight::test
