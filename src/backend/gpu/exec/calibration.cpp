// The GPU's `CalibrationRunner`. It launches each kernel by itself, and waits for the end of each run.
#include "backend/gpu/exec/executor.h"
#include "backend/gpu/exec/table_buffer.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/tuning/table.h"

namespace halfweight::gpu {
namespace {

class GpuRunner final : public CalibrationRunner {
 public:
  GpuRunner(Context& context, const Plan& plan, const TensorSource& tensors, const BackendOptions& options, int pages,
            const Tuning& tuning)
      : stream_(context),
        model_(plan, tensors, options, {}, stream_.get()),
        layout_(context.device(), options, attention_layers(plan, options),
                {.items = tuning.attention_splits(context.device(), head_shape(plan))}),
        executor_(model_, layout_.largest(), tuning, stream_.get()) {
    model_.allocate_cache(pages);
  }
  ~GpuRunner() override { cudaStreamSynchronize(stream_.get()); }

  void run(const Step& step, std::span<float> residual, std::span<Tap* const> taps) override {
    const Stream stream = stream_.get();
    const DeviceScope scope(*stream.context);
    Pass pass = tables_.upload(layout_, step, stream);
    pass.taps = taps;
    const int hidden_size = model_.plan().hidden_size;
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
  DeviceModel model_;
  StepLayout layout_;
  Executor executor_;
  TableBuffer tables_{layout_};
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
