// What pruning and quantizing ask of a device beyond calibration.h: memory, sums over tokens and dense algebra. The
// methods themselves are in src/compress, and their rules for single weights in the pruning_*.h beside this file.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/calibration.h"
#include "backend/pruning_admm.h"
#include "backend/pruning_gptq.h"
#include "backend/pruning_rules.h"
#include "base/memory.h"

namespace halfweight::pruning {

/// Throws unless `count` floats fit in the host's free memory.
inline void require_solver_memory(std::int64_t count) {
  require_memory(count * std::int64_t{sizeof(float)}, "updating a matrix's weights",
                 "close other programs, or if pruning, use --method wanda");
}

/// Holds one matrix on the device while a method updates its weights.
class Solver : public Interface {
 public:
  /// How many of the weights that were last scored have their rank in each bucket of `range`.
  [[nodiscard]] virtual Histogram count_buckets(RankRange range) = 0;
  /// Copies the results into the caller's weights, if the device worked on a copy.
  virtual void finish() = 0;
};

/// The sweep of SparseGPT and GPTQ. It settles the columns from left to right, a band of consecutive columns at a time.
class SweepSolver : public Solver {
 public:
  /// Turns to the next band, of at most `kBandColumns`, and scores its weights.
  virtual void move_to(int first, int width) = 0;
  /// Sweeps each row of the band, and subtracts the errors times the factor from the updates of all later columns.
  virtual void sweep(const Choice& choice) = 0;

  /// Gives the arrays of a `Grids`, for `round`. They are in host memory, and must outlive the solver.
  virtual void set_grids(std::span<const format::LevelGrid> of_groups, std::span<const std::int32_t> column_groups) = 0;
  /// Before the first band. The sweep then aims at the weights plus these, which are in host memory.
  virtual void set_updates(std::span<const float> updates) = 0;
  /// GPTQ's counterpart of `move_to` and `sweep`: rounds the band's weights, and updates all later columns.
  virtual void round(int first, int width) = 0;
};

/// Runs the steps of an ADMM iteration on an `AdmmState` that it owns.
class AdmmSolver : public Solver {
 public:
  /// Applies a pass to every weight.
  virtual void apply(AdmmPass pass, const Choice& choice) = 0;
  /// Adds the gaps times the inverse Hessian to the updates. The operands may be rounded to 8 significant bits.
  virtual void multiply() = 0;
};

/// Sums X^T X in fp32, where X is the input of a matrix, with a row for each token. Threads may work on different
/// Hessians at once. Once its sums are complete, a Hessian and its solvers are changed by one thread only.
class Hessian : public Tap {
 public:
  /// The diagonal of the sums, or after `factorize` that of the factor.
  [[nodiscard]] virtual std::vector<double> diagonal() const = 0;
  [[nodiscard]] std::vector<double> squares() const final { return diagonal(); }

  /// Before `reorder` and `factorize`. Adds `weight` times the sums of a Hessian of the same size and workbench.
  virtual void add_sums(const Hessian& other, float weight) = 0;
  /// Before `reorder` and `factorize`.
  virtual void add_to_diagonal(float term) = 0;

  /// Before `factorize`. Reorders the input channels, so that channel i is the one that was `order[i]`.
  virtual void reorder(std::span<const std::int32_t> order) = 0;
  /// Let H be the sums times `scale`, with the given diagonal. Replaces the sums with the upper Cholesky factor of
  /// H^-1, or keeps them and returns false if H is not positive definite.
  ///
  /// With J the reversal and L L^T = J H J, that factor is J L^-1 J: one factorization and one triangular inverse.
  [[nodiscard]] virtual bool factorize(float scale, std::span<const float> diagonal) = 0;
  /// After `factorize`. `weights` holds whole rows, in host memory; it and this must outlive the solver.
  [[nodiscard]] virtual std::unique_ptr<SweepSolver> make_sweep_solver(std::span<float> weights) = 0;

  /// After `factorize`. Replaces the factor with H^-1, to the precision of `AdmmSolver::multiply`.
  virtual void invert() = 0;
  /// After `invert`. `weights` is as for a sweep, and `norms` as for an `AdmmState`, but in host memory; all must
  /// outlive the solver.
  [[nodiscard]] virtual std::unique_ptr<AdmmSolver> make_admm_solver(std::span<float> weights,
                                                                     std::span<const float> norms) = 0;
};

/// Sums E^T X in fp32, where X is the input of a matrix and E is what its output lacks, with a row for each token.
class ErrorSums : public Interface {
 public:
  /// E is `wanted` minus `actual`, which lie on the host or the device.
  virtual void add(const TapInput& input, std::span<const float> wanted, std::span<const float> actual) = 0;
  /// The sums times H^-1, row-major. `factorized` is of the same workbench, and after `Hessian::factorize`.
  [[nodiscard]] virtual std::vector<float> times_inverse(const Hessian& factorized) const = 0;
};

/// Takes the inputs of one expert, and the number of tokens that they come from.
using ExpertVisitor = std::function<void(int expert, const TapInput& input, int tokens)>;

/// A device's resources while one model is calibrated. It must outlive the objects that it makes.
class Workbench : public Interface {
 public:
  /// Room for the residual stream in the device's own memory, or nothing if it is better left in the host's.
  /// Call once.
  [[nodiscard]] virtual std::span<float> allocate_residual(std::int64_t count) = 0;
  /// Copies values of the residual stream, wherever they lie.
  virtual void copy_residual(std::span<const float> from, std::span<float> to) const = 0;
  /// How much of the memory that holds Hessians is free.
  [[nodiscard]] virtual std::int64_t free_bytes() const = 0;

  /// A tap that sums only the square of each input channel, which is the Hessian's diagonal.
  [[nodiscard]] virtual std::unique_ptr<Tap> make_tap(int columns) = 0;
  [[nodiscard]] virtual std::unique_ptr<Hessian> make_hessian(int columns) = 0;
  [[nodiscard]] virtual std::unique_ptr<ErrorSums> make_error_sums(int rows, int columns) = 0;

  /// Divides what the tap of `matrix` was given among the experts that have any of it. A matrix that holds no experts
  /// counts as expert 0.
  virtual void split(const PlannedMatrix& matrix, const TapInput& input, const ExpertVisitor& visit) const = 0;
};

/// `device` is not `kAuto`.
std::unique_ptr<Workbench> make_workbench(Device device);

}  // namespace halfweight::pruning
