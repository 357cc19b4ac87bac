// A solver's arrays are row-major and BLAS's are column-major, so each GEMM here is the transposed one.
#include "backend/gpu/pruning/solvers.h"

#include "backend/gpu/pruning/kernels.h"

namespace halfweight::gpu {
namespace {

using pruning::Histogram;
using pruning::kBandColumns;

/// A solver's memory: a copy of the caller's weights, more floats that start as zeros, and keys.
class Arrays : Immovable {
 public:
  Arrays(std::span<float> weights, std::size_t scratch, std::size_t keys, Stream stream)
      : host_weights_(weights), floats_(weights.size() + scratch), keys_(keys), stream_(stream) {
    copy(floats_.data(), weights.data(), weights.size(), stream);
  }
  ~Arrays() { cudaStreamSynchronize(stream_); }

  [[nodiscard]] float* weights() const { return floats_.data(); }
  [[nodiscard]] float* scratch() const { return floats_.data() + host_weights_.size(); }
  [[nodiscard]] pruning::Key* keys() const { return keys_.data(); }
  [[nodiscard]] Stream stream() const { return stream_; }
  [[nodiscard]] Context& context() const { return *stream_.context; }

  /// Counts the ranks of the first `size` keys.
  [[nodiscard]] Histogram count_buckets(std::int64_t size, pruning::RankRange range) const {
    const DeviceScope scope(context());
    check(cudaMemsetAsync(counts_.data(), 0, counts_.bytes(), stream_), "clearing memory");
    launch_count(keys_.data(), size, range, counts_.data(), stream_);
    Histogram histogram{};
    copy(histogram.data(), counts_.data(), histogram.size(), stream_);
    synchronize(stream_);
    return histogram;
  }

  void download_weights() const {
    const DeviceScope scope(context());
    copy(host_weights_.data(), floats_.data(), host_weights_.size(), stream_);
    synchronize(stream_);
  }

 private:
  std::span<float> host_weights_;
  DeviceBuffer<float> floats_;
  DeviceBuffer<pruning::Key> keys_;
  DeviceBuffer<unsigned long long> counts_{pruning::kBuckets};
  Stream stream_;
};

class SweepSolver final : public pruning::SweepSolver {
 public:
  SweepSolver(std::span<float> weights, const float* factor, std::int64_t rows, std::int64_t columns,
              const Algebra& algebra, Stream stream)
      : arrays_(weights, rows * (columns + kBandColumns), rows * kBandColumns, stream),
        band_{.weights = arrays_.weights(),
              .updates = arrays_.scratch(),
              .errors = arrays_.scratch() + weights.size(),
              .factor = factor,
              .rows = rows,
              .columns = columns},
        algebra_(algebra) {}

  void move_to(int first, int width) override {
    const DeviceScope scope(arrays_.context());
    band_.first = first;
    band_.width = width;
    launch_score(band_, arrays_.keys(), arrays_.stream());
  }

  Histogram count_buckets(pruning::RankRange range) override {
    return arrays_.count_buckets(band_.rows * band_.width, range);
  }

  void sweep(const pruning::Choice& choice) override {
    const DeviceScope scope(arrays_.context());
    launch_sweep(band_, choice, arrays_.stream());
    update_later_columns();
  }

  void set_grids(std::span<const format::LevelGrid> of_groups, std::span<const std::int32_t> column_groups) override {
    const DeviceScope scope(arrays_.context());
    group_grids_ = upload(std::vector(of_groups.begin(), of_groups.end()), arrays_.stream());
    column_groups_ = upload(std::vector(column_groups.begin(), column_groups.end()), arrays_.stream());
  }

  void set_updates(std::span<const float> updates) override {
    const DeviceScope scope(arrays_.context());
    copy(band_.updates, updates.data(), updates.size(), arrays_.stream());
    synchronize(arrays_.stream());
  }

  void round(int first, int width) override {
    const DeviceScope scope(arrays_.context());
    band_.first = first;
    band_.width = width;
    const std::int64_t groups = static_cast<std::int64_t>(group_grids_.size()) / band_.rows;
    launch_round(band_, {group_grids_.data(), column_groups_.data(), groups}, arrays_.stream());
    update_later_columns();
  }

  void finish() override { arrays_.download_weights(); }

 private:
  void update_later_columns() {
    if (band_.end() == band_.columns) return;
    algebra_.multiply({.m = band_.columns - band_.end(),
                       .n = band_.rows,
                       .k = band_.width,
                       .a = {.values = band_.factor + band_.at(band_.first, band_.width), .pitch = band_.columns},
                       .b = {.values = band_.errors, .pitch = kBandColumns},
                       .out = band_.updates + band_.end(),
                       .out_pitch = band_.columns,
                       .alpha = -1});
  }

  /// These two are destroyed after `arrays_`, whose destructor waits for the kernels that read them.
  DeviceBuffer<format::LevelGrid> group_grids_;
  DeviceBuffer<std::int32_t> column_groups_;
  Arrays arrays_;
  pruning::Band band_;
  const Algebra& algebra_;
};

class AdmmSolver final : public pruning::AdmmSolver {
 public:
  AdmmSolver(std::span<float> weights, std::span<const float> norms, const float* inverse, const Algebra& algebra,
             Stream stream)
      : arrays_(weights, (2 * weights.size()) + norms.size(), weights.size(), stream),
        state_{.weights = arrays_.weights(),
               .updates = arrays_.scratch(),
               .gaps = arrays_.scratch() + weights.size(),
               .keys = arrays_.keys(),
               .norms = arrays_.scratch() + (2 * weights.size()),
               .rows = std::ssize(weights) / std::ssize(norms),
               .columns = static_cast<int>(norms.size())},
        inverse_(inverse),
        algebra_(algebra) {
    copy(arrays_.scratch() + (2 * weights.size()), norms.data(), norms.size(), stream);
  }

  void apply(pruning::AdmmPass pass, const pruning::Choice& choice) override {
    const DeviceScope scope(arrays_.context());
    launch_admm(state_, pass, choice, arrays_.stream());
  }

  Histogram count_buckets(pruning::RankRange range) override {
    return arrays_.count_buckets(state_.rows * state_.columns, range);
  }

  // The inverse is symmetric. Calling it transposed gives the layout that Hopper's TF32 instructions read directly.
  void multiply() override {
    const DeviceScope scope(arrays_.context());
    algebra_.multiply({.m = state_.columns,
                       .n = state_.rows,
                       .k = state_.columns,
                       .a = {.values = inverse_, .pitch = state_.columns, .transposed = true},
                       .b = {.values = state_.gaps, .pitch = state_.columns},
                       .out = state_.updates,
                       .out_pitch = state_.columns,
                       .allow_tf32 = true});
  }

  void finish() override { arrays_.download_weights(); }

 private:
  Arrays arrays_;
  pruning::AdmmState state_;
  const float* inverse_;
  const Algebra& algebra_;
};

}  // namespace

std::unique_ptr<pruning::SweepSolver> make_sweep_solver(std::span<float> weights, const float* factor,
                                                        std::int64_t columns, const Algebra& algebra, Stream stream) {
  const DeviceScope scope(*stream.context);
  return std::make_unique<SweepSolver>(weights, factor, std::ssize(weights) / columns, columns, algebra, stream);
}

std::unique_ptr<pruning::AdmmSolver> make_admm_solver(std::span<float> weights, std::span<const float> norms,
                                                      const float* inverse, const Algebra& algebra, Stream stream) {
  const DeviceScope scope(*stream.context);
  return std::make_unique<AdmmSolver>(weights, norms, inverse, algebra, stream);
}

}  // namespace halfweight::gpu
