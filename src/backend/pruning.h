// What pruning asks of a device beyond `Backend::run_block`: memory, sums over tokens and dense algebra. The methods
// themselves are in src/prune and pruning_rules.h.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/pruning_rules.h"

namespace halfweight::pruning {

/// One matrix on its way through SparseGPT. Bands are taken from left to right.
class Solver : public Interface {
 public:
  /// Turns to the next band, of at most `kBandColumns`.
  void move_to(int first, int width) {
    band_.first = first;
    band_.width = width;
  }

  [[nodiscard]] virtual Histogram count_buckets() = 0;
  /// The ranks, in any order, of the band's `size` weights in a bucket.
  [[nodiscard]] virtual std::vector<Rank> gather_bucket(int bucket, std::int64_t size) = 0;
  /// Sweeps each row of the band, and subtracts the errors times the factor from the updates of all later columns.
  virtual void sweep(const Choice& choice) = 0;
  /// Brings the caller's weights up to date.
  virtual void finish() = 0;

 protected:
  explicit Solver(const Band& band) : band_(band) {}
  [[nodiscard]] const Band& band() const { return band_; }

 private:
  Band band_;
};

/// A tap that sums X^T X, in fp32.
class Hessian : public Tap {
 public:
  /// Let H be the sums times `scale`, with the given diagonal. Replaces the sums with the upper Cholesky factor of
  /// H^-1, or keeps them and returns false if H is not positive definite.
  ///
  /// With J the reversal and L L^T = J H J, that factor is J L^-1 J: one factorization and one triangular inverse.
  [[nodiscard]] virtual bool factorize(float scale, std::span<const float> diagonal) = 0;
  /// After `factorize`. `weights` holds whole rows, in host memory; it and this must outlive the solver.
  [[nodiscard]] virtual std::unique_ptr<Solver> make_solver(std::span<float> weights) = 0;
};

/// A device, for the length of one model's pruning. It must outlive what it makes.
class Workbench : public Interface {
 public:
  /// Room for the residual stream in the device's own memory, or nothing if it is better left in the host's.
  /// Call once.
  [[nodiscard]] virtual std::span<float> allocate_stream(std::int64_t count) = 0;
  /// Copies host memory to either.
  virtual void copy(std::span<const float> from, float* to) = 0;

  /// A tap that sums only the squares.
  [[nodiscard]] virtual std::unique_ptr<Tap> make_tap(int columns) = 0;
  [[nodiscard]] virtual std::unique_ptr<Hessian> make_hessian(int columns) = 0;
};

/// `device` is resolved.
std::unique_ptr<Workbench> make_workbench(Device device);

}  // namespace halfweight::pruning
