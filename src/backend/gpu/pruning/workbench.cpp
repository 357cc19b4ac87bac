// The GPU's share of pruning; backend/pruning.h states the contracts.
#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "backend/gpu/gpu.h"
#include "backend/gpu/pruning/algebra.h"
#include "backend/gpu/pruning/kernels.h"
#include "backend/gpu/pruning/solvers.h"

namespace halfweight::gpu {
namespace {

// The residual stays on the GPU if it takes at most a quarter of the free memory. The rest is for a block's matrices.
constexpr std::int64_t kResidualShare = 4;

/// Copies `count` floats that lie the given numbers of floats apart, and waits for them.
void copy_strided(float* to, std::size_t to_stride, const float* from, std::size_t from_stride, std::size_t count,
                  Stream stream) {
  check(cudaMemcpy2DAsync(to, to_stride * sizeof(float), from, from_stride * sizeof(float), sizeof(float), count,
                          cudaMemcpyDefault, stream),
        "copying memory");
  synchronize(stream);
}

/// A stream and the libraries' handles for each thread that asks, so that the threads' small kernels run side by side.
class ThreadQueues {
 public:
  struct Queue {
    explicit Queue(Context& context) : stream(context) {}

    OwnedStream stream;
    Algebra algebra{stream.get()};
  };

  explicit ThreadQueues(Context& context) : context_(context) {}

  const Queue& own() {
    const std::scoped_lock lock(mutex_);
    const DeviceScope scope(context_);
    return queues_.try_emplace(std::this_thread::get_id(), context_).first->second;
  }

 private:
  Context& context_;
  std::mutex mutex_;
  std::map<std::thread::id, Queue> queues_;
};

class Squares final : public Tap {
 public:
  Squares(int columns, Stream stream) : sums_(columns), stream_(stream) {}

  void add(const TapInput& input) override {
    launch_squares(std::get<GpuTapInput>(input), static_cast<int>(sums_.size()), sums_.data());
  }
  [[nodiscard]] std::vector<double> squares() const override {
    const DeviceScope scope(*stream_.context);
    return download(sums_.data(), sums_.size(), stream_);
  }

 private:
  DeviceBuffer<double> sums_;
  Stream stream_;
};

class Hessian final : public pruning::Hessian {
 public:
  Hessian(int columns, ThreadQueues& queues) : size_(columns), values_(size_ * size_), queues_(queues) {}

  void add(const TapInput& input) override {
    algebra().add_gram_matrix(std::get<GpuTapInput>(input), static_cast<int>(size_), values_.data());
  }

  [[nodiscard]] std::vector<double> diagonal() const override {
    const DeviceScope scope(*stream().context);
    std::vector<float> entries(size_);
    copy_strided(entries.data(), 1, values_.data(), size_ + 1, size_, stream());
    return {entries.begin(), entries.end()};
  }

  void add_sums(const pruning::Hessian& other, float weight) override {
    const DeviceScope scope(*stream().context);
    launch_add(dynamic_cast<const Hessian&>(other).values_.data(), size_ * size_, weight, values_.data(), stream());
  }

  void add_to_diagonal(float term) override {
    const DeviceScope scope(*stream().context);
    std::vector<float> sums(size_);
    std::ranges::transform(diagonal(), sums.begin(), [term](double sum) { return static_cast<float>(sum) + term; });
    set_diagonal(values_, sums);
  }

  void reorder(std::span<const std::int32_t> order) override {
    const DeviceScope scope(*stream().context);
    const auto on_device = upload(std::vector(order.begin(), order.end()), stream());
    DeviceBuffer<float> reordered(values_.size());
    launch_reorder(values_.data(), size_, on_device.data(), reordered.data(), stream());
    synchronize(stream());
    values_ = std::move(reordered);
  }

  bool factorize(float scale, std::span<const float> diagonal) override {
    const DeviceScope scope(*stream().context);
    DeviceBuffer<float> other(values_.size());
    launch_reverse(values_.data(), size_ * size_, scale, other.data(), stream());
    set_diagonal(other, {diagonal.rbegin(), diagonal.rend()});
    if (!algebra().cholesky(other.data(), size_)) return false;
    check(cudaMemsetAsync(values_.data(), 0, values_.bytes(), stream()), "clearing memory");
    set_diagonal(values_, std::vector<float>(size_, 1));
    algebra().solve_transposed(other.data(), size_, values_.data());  // Read by rows, that is L^-1.
    launch_reverse(values_.data(), size_ * size_, 1, other.data(), stream());
    synchronize(stream());
    values_ = std::move(other);
    return true;
  }

  std::unique_ptr<pruning::SweepSolver> make_sweep_solver(std::span<float> weights) override {
    return gpu::make_sweep_solver(weights, values_.data(), size_, algebra(), stream());
  }

  void invert() override {
    const DeviceScope scope(*stream().context);
    DeviceBuffer<float> inverse(values_.size());
    // Read by columns, the upper factor is the lower one, and the inverse is that times its transpose.
    algebra().multiply({.m = size_,
                        .n = size_,
                        .k = size_,
                        .a = {.values = values_.data(), .pitch = size_},
                        .b = {.values = values_.data(), .pitch = size_, .transposed = true},
                        .out = inverse.data(),
                        .out_pitch = size_,
                        .allow_tf32 = true});
    synchronize(stream());
    values_ = std::move(inverse);
  }

  std::unique_ptr<pruning::AdmmSolver> make_admm_solver(std::span<float> weights,
                                                        std::span<const float> norms) override {
    return gpu::make_admm_solver(weights, norms, values_.data(), algebra(), stream());
  }

  /// After `factorize`. Read by columns, the upper factor is a lower one, F, and H^-1 is F F^T.
  [[nodiscard]] const float* lower_factor() const { return values_.data(); }

 private:
  [[nodiscard]] Stream stream() const { return queues_.own().stream.get(); }
  [[nodiscard]] const Algebra& algebra() const { return queues_.own().algebra; }

  void set_diagonal(const DeviceBuffer<float>& matrix, const std::vector<float>& diagonal) const {
    copy_strided(matrix.data(), size_ + 1, diagonal.data(), 1, size_, stream());
  }

  std::int64_t size_;
  DeviceBuffer<float> values_;
  ThreadQueues& queues_;
};

/// Its sums are row-major and BLAS's matrices are column-major, so each GEMM here is the transposed one.
class ErrorSums final : public pruning::ErrorSums {
 public:
  ErrorSums(int rows, int columns, const ThreadQueues::Queue& queue)
      : rows_(rows), columns_(columns), sums_(rows_ * columns_), algebra_(queue.algebra), stream_(queue.stream.get()) {}

  void add(const TapInput& tapped, std::span<const float> wanted, std::span<const float> actual) override {
    const DeviceScope scope(*stream_.context);
    const auto& input = std::get<GpuTapInput>(tapped);
    const DeviceBuffer<float> x(input.tokens * columns_);
    launch_widen(input, static_cast<int>(columns_), x.data());
    synchronize(static_cast<cudaStream_t>(input.stream));

    const DeviceBuffer<float> errors(wanted.size());
    const DeviceBuffer<float> subtracted(actual.size());
    copy(errors.data(), wanted.data(), wanted.size(), stream_);
    copy(subtracted.data(), actual.data(), actual.size(), stream_);
    launch_add(subtracted.data(), std::ssize(actual), -1, errors.data(), stream_);
    algebra_.multiply({.m = columns_,
                       .n = rows_,
                       .k = input.tokens,
                       .a = {.values = x.data(), .pitch = columns_},
                       .b = {.values = errors.data(), .pitch = rows_, .transposed = true},
                       .out = sums_.data(),
                       .out_pitch = columns_,
                       .allow_tf32 = true});
    synchronize(stream_);
  }

  [[nodiscard]] std::vector<float> times_inverse(const pruning::Hessian& factorized) const override {
    const DeviceScope scope(*stream_.context);
    const float* factor = dynamic_cast<const Hessian&>(factorized).lower_factor();
    const auto multiply = [&](bool transposed, const DeviceBuffer<float>& by, const DeviceBuffer<float>& out) {
      algebra_.multiply({.m = columns_,
                         .n = rows_,
                         .k = columns_,
                         .a = {.values = factor, .pitch = columns_, .transposed = transposed},
                         .b = {.values = by.data(), .pitch = columns_},
                         .out = out.data(),
                         .out_pitch = columns_});
    };
    const DeviceBuffer<float> times_factor(sums_.size());
    const DeviceBuffer<float> result(sums_.size());
    multiply(true, sums_, times_factor);
    multiply(false, times_factor, result);
    return download(result.data(), result.size(), stream_);
  }

 private:
  std::int64_t rows_;
  std::int64_t columns_;
  DeviceBuffer<float> sums_;
  const Algebra& algebra_;
  Stream stream_;
};

class Workbench final : public pruning::Workbench {
 public:
  explicit Workbench(Context& context) : context_(context) {}

  std::span<float> allocate_residual(std::int64_t count) override {
    const DeviceScope scope(context_);
    if (count * std::int64_t{sizeof(float)} > context_.free_bytes() / kResidualShare) return {};
    residual_ = DeviceBuffer<float>(count);
    return {residual_.data(), residual_.size()};
  }

  void copy_residual(std::span<const float> from, std::span<float> to) const override {
    const DeviceScope scope(context_);
    copy(to.data(), from.data(), from.size(), stream_.get());
    synchronize(stream_.get());
  }

  [[nodiscard]] std::int64_t free_bytes() const override { return context_.free_bytes(); }

  std::unique_ptr<Tap> make_tap(int columns) override {
    const DeviceScope scope(context_);
    return std::make_unique<Squares>(columns, stream_.get());
  }

  std::unique_ptr<pruning::Hessian> make_hessian(int columns) override {
    const DeviceScope scope(context_);
    return std::make_unique<Hessian>(columns, queues_);
  }

  std::unique_ptr<pruning::ErrorSums> make_error_sums(int rows, int columns) override {
    const DeviceScope scope(context_);
    return std::make_unique<ErrorSums>(rows, columns, queues_.own());
  }

  void split(const PlannedMatrix& matrix, const TapInput& input, const pruning::ExpertVisitor& visit) const override {
    const auto& all = std::get<GpuTapInput>(input);
    if (!matrix.holds_experts()) return visit(0, input, all.tokens);
    const std::vector<int> starts = download(all.first_rows, matrix.experts + 1, static_cast<cudaStream_t>(all.stream));
    for (int expert = 0; expert < matrix.experts; ++expert) {
      const GpuTapInput own{.values = all.values + (std::int64_t{starts[expert]} * pitch_of(matrix.columns)),
                            .tokens = starts[expert + 1] - starts[expert],
                            .dtype = all.dtype,
                            .stream = all.stream};
      if (own.tokens > 0) visit(expert, own, own.tokens);
    }
  }

 private:
  Context& context_;
  OwnedStream stream_{context_};
  /// Each block asks for what the one before it gave back, and mapping that anew is slow.
  std::shared_ptr<void> retention_ = context_.allocator().retain();
  DeviceBuffer<float> residual_;
  ThreadQueues queues_{context_};
};

}  // namespace

std::unique_ptr<pruning::Workbench> make_workbench() { return std::make_unique<Workbench>(Context::of(kDefaultGpu)); }

}  // namespace halfweight::gpu
