#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "backend/cpu/matrix.h"
#include "backend/cpu/multiplier.h"
#include "backend/cpu/processor.h"
#include "backend/cpu/tasks.h"
#include "backend/timing.h"
#include "base/clock.h"

namespace halfweight::cpu {
namespace {

constexpr int kMinRuns = 5;
constexpr double kMinSeconds = 0.2;

/// A loop that reads this many bytes over and over finds none of them in a cache.
std::int64_t uncached_bytes() {
  constexpr std::int64_t kMegabyte = 1 << 20;
  std::int64_t cache = 0;
#ifdef _SC_LEVEL3_CACHE_SIZE
  cache = sysconf(_SC_LEVEL3_CACHE_SIZE);
#endif
  return std::clamp(4 * cache, 256 * kMegabyte, 1024 * kMegabyte);
}

/// The median seconds of a call, after one that warms up.
template <typename Call>
double median_seconds(const Call& call) {
  call();
  std::vector<double> times;
  double total = 0;
  while (std::ssize(times) < kMinRuns || total < kMinSeconds) {
    const auto start = Clock::now();
    call();
    times.push_back(seconds_since(start));
    total += times.back();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// Copies of a packed matrix, used in turn so that none is in a cache when its turn comes.
class Rotation {
 public:
  explicit Rotation(const Matrix& matrix) {
    const MatrixView& view = matrix.view();
    const std::int64_t masks = view.masks == nullptr ? 0 : ceil_div(view.rows, kPanelRows) * view.columns;
    const std::int64_t values = round_up(matrix.value_count() + kPanelRows, kPanelRows);
    const std::int64_t count = ceil_div(uncached_bytes(), matrix.bytes());
    require_memory(count * matrix.bytes(), "the benchmark's weights", "close other programs, or use a smaller matrix");
    values_ = Buffer<Half>(count * values, Paging::kHuge);
    masks_ = Buffer<std::uint32_t>(count * masks, Paging::kHuge);
    views_.assign(count, view);
    run_tasks(count, [&](std::int64_t i) {
      views_[i].values = values_.data() + (i * values);
      views_[i].masks = masks_.data() + (i * masks);
      std::copy_n(view.values, matrix.value_count(), values_.data() + (i * values));
      std::copy_n(view.masks, masks, masks_.data() + (i * masks));
    });
  }

  const MatrixView& next() { return views_[turn_++ % views_.size()]; }

 private:
  Buffer<Half> values_;
  Buffer<std::uint32_t> masks_;
  std::vector<MatrixView> views_;
  std::size_t turn_ = 0;
};

double relative_distance(std::span<const float> values, std::span<const float> reference) {
  double distance = 0;
  double size = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    distance += std::pow(static_cast<double>(values[i]) - reference[i], 2);
    size += std::pow(static_cast<double>(reference[i]), 2);
  }
  return distance == 0 ? 0 : std::sqrt(distance / size);
}

}  // namespace

LinearReport time_linear(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype,
                         std::span<const int> batches) {
  const std::string_view instruction_set = chosen_instruction_set();
  const std::int64_t rows = planned.rows();
  const std::int64_t columns = planned.columns;
  // There are two packed matrices, and at least one copy of each to rotate through.
  require_memory(4 * rows * columns * std::int64_t{sizeof(Half)}, "the benchmark's weights", "use a smaller matrix");
  const Matrix ours = load_matrix(planned, tensors, dtype);
  const Matrix dense(rows, columns, dtype, Format::kDense, reader_of(planned, tensors, dtype));
  const auto bytes = static_cast<double>(ours.bytes());
  LinearReport timing{.device_name = describe_processor(instruction_set),
                      .baseline = "halfweight " + std::string(name_of(dense.view().codec)),
                      .format = std::string(name_of(ours.view().codec)),
                      .bits_per_weight = 8 * bytes / static_cast<double>(rows * columns),
                      .residual_share = static_cast<double>(ours.outliers()) / static_cast<double>(rows * columns),
                      .bytes_per_second = measure_bandwidth()};

  Rotation our_copies(ours);
  Rotation dense_copies(dense);
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (const int batch : batches) {
    require_memory(2 * (rows + columns) * batch * std::int64_t{sizeof(float)}, "the benchmark's activations",
                   "use a smaller batch");
    std::vector<float> x(batch * columns);
    std::ranges::generate(x, [&] { return normal(random); });
    Multiplier multiplier(*find_kernels(instruction_set), batch, columns);
    const auto microseconds = [&](Rotation& copies, std::vector<float>& y) {
      return 1e6 * median_seconds([&] {
               multiplier.set_input(x.data(), batch, columns);
               multiplier.multiply(copies.next(), {}, y.data(), Write::kSet);
             });
    };
    std::vector<float> y(batch * rows);
    std::vector<float> baseline_y(batch * rows);
    timing.batches.push_back({.batch = batch,
                              .microseconds = microseconds(our_copies, y),
                              .baseline_microseconds = microseconds(dense_copies, baseline_y),
                              .floor_microseconds = 1e6 * bytes / timing.bytes_per_second,
                              .error = relative_distance(y, baseline_y)});
  }
  return timing;
}

double measure_bandwidth() {
  constexpr std::int64_t kTaskValues = 1 << 19;
  const Kernels& kernels = *find_kernels(chosen_instruction_set());
  const std::int64_t tasks = uncached_bytes() / (kTaskValues * std::int64_t{sizeof(float)});
  const std::int64_t bytes = tasks * kTaskValues * std::int64_t{sizeof(float)};
  require_memory(bytes, "measuring the bandwidth", "close other programs");
  Buffer<float> values(tasks * kTaskValues, Paging::kHuge);
  // Pages that were never written all map to one page of zeros, which would stay in the cache.
  run_tasks(tasks, [&](std::int64_t i) { std::fill_n(values.data() + (i * kTaskValues), kTaskValues, 1.0F); });
  return static_cast<double>(bytes) / median_seconds([&] {
           run_tasks(tasks,
                     [&](std::int64_t i) { kernels.sum_of_squares(values.data() + (i * kTaskValues), kTaskValues); });
         });
}

}  // namespace halfweight::cpu
