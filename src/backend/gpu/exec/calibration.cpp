// The GPU's `CalibrationRunner`. It launches each kernel by itself, and waits for the end of each run.
#include "backend/gpu/exec/executor.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/tuning/table.h"

namespace halfweight::gpu {
namespace {

class GpuRunner final : public CalibrationRunner {
 public:
  GpuRunner(Context& context, const Plan& plan, const TensorSource& tensors, const BackendOptions& options, int pages,
            const Tuning& tuning)
      : stream_(context),
        layout_(options, {.items = tuning.attention_splits(context.device(), head_shape(plan))}, widest_window(plan)),
        executor_(plan, load_weights(plan, tensors, {}, stream_.get()), layout_.largest(), tuning, stream_.get()) {
    executor_.allocate_cache(pages);
  }
  ~GpuRunner() override { cudaStreamSynchronize(stream_.get()); }

  void run(const Step& step, std::span<float> residual, std::span<Tap* const> taps) override {
    const Stream stream = stream_.get();
    const DeviceScope scope(*stream.context);
    const StepShape shape = layout_.shape_of(step);
    copy(tables_.data(), host_tables_.data(), layout_.write(step, shape, host_tables_.data()), stream);
    Pass pass{.shape = shape, .tables = StepLayout::locate(shape, tables_.data()), .taps = taps};
    const int hidden_size = executor_.plan().hidden_size;
    pass.shape.rows = static_cast<int>(residual.size() / hidden_size);  // Padding rows would count towards the taps.

    const auto copy_rows = [&](float* to, int to_pitch, const float* from, int from_pitch) {
      check(cudaMemcpy2DAsync(to, to_pitch * sizeof(float), from, from_pitch * sizeof(float),
                              hidden_size * sizeof(float), pass.shape.rows, cudaMemcpyDefault, stream),
            "copying activations");
    };
    copy_rows(executor_.residual(), pitch_of(hidden_size), residual.data(), hidden_size);
    executor_.enqueue(pass);
    if (taps.empty()) copy_rows(residual.data(), hidden_size, executor_.residual(), pitch_of(hidden_size));
    synchronize(stream);
  }

 private:
  OwnedStream stream_;
  StepLayout layout_;
  Executor executor_;
  PinnedBuffer<std::byte> host_tables_{layout_.max_bytes()};
  DeviceBuffer<std::byte> tables_{layout_.max_bytes()};
};

}  // namespace

std::unique_ptr<CalibrationRunner> make_runner(const Plan& plan, const TensorSource& tensors,
                                               const BackendOptions& options, int pages) {
  check_limits(plan);
  Context& context = Context::of(kDefaultGpu);
  const DeviceScope scope(context);
  return std::make_unique<GpuRunner>(context, plan, tensors, options, pages, load_tuning(context.device()));
}

}  // namespace halfweight::gpu
