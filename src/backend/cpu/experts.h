// Runs a mixture of experts.
//
// A token has a *slot* for each expert that it chose. The slots of a step are sorted by expert, so that one grouped
// GEMM reads each chosen expert once and no other. A token's slots are summed in the order of its choice, so its result
// depends neither on the other tokens nor on the threads.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/calibration.h"
#include "backend/cpu/multiplier.h"
#include "backend/cpu/weights.h"

namespace halfweight::cpu {

/// For each layer call `route`, `run_up`, and then `run_down` or `observe_down`. All inputs and outputs are row-major,
/// with a row for each token.
class Experts {
 public:
  Experts(const Kernels& kernels, const Plan& plan, std::int64_t max_tokens);

  [[nodiscard]] std::int64_t scratch_bytes() const;

  /// Chooses each token's experts from the router's logits.
  void route(const Router& router, const float* logits, std::int64_t tokens);
  /// Computes the activation of each slot. A `tap` that is not null gets each expert's inputs.
  void run_up(const LoadedMatrix& up, Activation activation, const float* x, Tap* tap);
  /// Writes the weighted sum of each token's experts.
  void run_down(const LoadedMatrix& down, float* out);
  /// Gives the tap each expert's input of the down matrix.
  void observe_down(Tap& tap);

 private:
  /// The largest of each size in any layer.
  struct Sizes {
    std::int64_t slots = 0;
    std::int64_t inputs = 0;
    std::int64_t outputs = 0;
  };
  struct Slot {
    int expert = 0;
    float weight = 0;
    /// Its place among the sorted slots.
    int row = 0;
  };
  /// The sorted slots of an expert that has any.
  struct Run {
    int expert = 0;
    int first = 0;
    int count = 0;
  };

  static Sizes sizes_of(const Plan& plan, std::int64_t max_tokens);
  static void choose(const Router& router, const float* logits, std::span<Slot> slots);
  void sort_slots(int experts);
  /// outputs = each expert's matrix, times the multiplier's input.
  void multiply(const LoadedMatrix& matrix);

  const Kernels* kernels_;
  Sizes sizes_;
  Multiplier multiplier_;
  /// These two have a row for each of the sorted slots.
  Buffer<float> outputs_;
  Buffer<float> activations_;

  std::int64_t chosen_ = 0;
  /// The width of a row of `activations_`.
  std::int64_t width_ = 0;
  /// Token by token, with the likeliest expert first.
  std::vector<Slot> slots_;
  /// The token of each sorted slot.
  std::vector<int> tokens_;
  std::vector<Run> runs_;
  std::vector<int> next_rows_;
  std::vector<GemmGroup> groups_;
};

}  // namespace halfweight::cpu
