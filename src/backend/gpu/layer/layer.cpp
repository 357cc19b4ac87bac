// A packed matrix that is multiplied between the kernels of another framework, such as PyTorch.
//
// Dependent launch (runtime/launch.cuh) is sound there. Before our kernels await the one ahead of them, they read only
// the weights and the bias: copies of our own, complete before the constructor returns and never written again. They
// touch x, out and scratch afterwards. A kernel that follows either starts when ours has ended, or awaits it likewise.
#include <algorithm>
#include <functional>

#include "backend/gpu/gpu.h"

#include "backend/gpu/layer/scratch_pool.h"

namespace halfweight::gpu {
namespace {

static_assert(LinearLayer::pitch(1) == pitch_of(1));

/// Adds rows of zeros up to the pitch, as a model's matrices have.
PackedMatrix pack_padded(const DenseLinear& dense, Storage storage, Stream stream) {
  const auto* weights = static_cast<const Half*>(dense.weights);
  const int rows = pitch_of(dense.rows);
  if (rows == dense.rows) return pack(weights, rows, dense.columns, dense.dtype, storage, stream);
  const DeviceBuffer<Half> padded(static_cast<std::size_t>(rows) * dense.columns);
  copy(padded.data(), weights, static_cast<std::size_t>(dense.rows) * dense.columns, stream);
  return pack(padded.data(), rows, dense.columns, dense.dtype, storage, stream);
}

DeviceBuffer<float> upload_bias(const DenseLinear& dense, cudaStream_t stream) {
  std::vector<float> bias(dense.bias.begin(), dense.bias.end());
  bias.resize(pitch_of(static_cast<int>(bias.size())));
  return upload(bias, stream);
}

class Layer final : public LinearLayer, public std::enable_shared_from_this<Layer> {
 public:
  Layer(const DenseLinear& dense, Storage storage, Stream stream)
      : context_(*stream.context),
        rows_(dense.rows),
        matrix_(pack_padded(dense, storage, stream)),
        bias_(upload_bias(dense, stream)) {}

  ~Layer() override {
    const DeviceScope scope(context_);
    const RelaxedScope relaxed;
    context_.shared<ScratchPool>().remove(matrix_);
    matrix_ = {}, bias_ = {};  // Freeing needs the relaxed scope too.
  }

  [[nodiscard]] const PackedMatrix& matrix() const { return matrix_; }
  [[nodiscard]] std::string_view layout() const override { return name_of(matrix_.codec); }
  [[nodiscard]] std::int64_t bytes() const override { return matrix_.bytes(); }

  void multiply(const Half* x, std::int64_t tokens, Half* out, void* stream) const override {
    const std::int64_t slice = std::min<std::int64_t>(tokens, ScratchPool::max_tokens(matrix_));
    run(static_cast<int>(slice), stream, [&](const GemmRunner& runner, Stream own) {
      for (std::int64_t first = 0; first < tokens; first += slice) {
        runner.multiply(matrix_, row_at(x, first, pitch_of(matrix_.columns)),
                        static_cast<int>(std::min(slice, tokens - first)),
                        Epilogue{.bias = bias_.data(), .out = row_at(out, first, matrix_.rows)}, own);
      }
    });
  }

  void unpack(Half* out, void* stream) const override {
    run(0, stream, [&](const GemmRunner&, Stream own) { launch_expand(matrix_, 0, rows_, out, own); });
  }

 private:
  template <typename Enqueue>
  void run(int tokens, void* stream, const Enqueue& enqueue) const {
    const DeviceScope scope(context_);
    const RelaxedScope relaxed;
    context_.shared<ScratchPool>().run({shared_from_this(), &matrix_}, tokens, static_cast<cudaStream_t>(stream),
                                       std::cref(enqueue));
  }

  Context& context_;
  /// The layer's own rows, without the matrix's padding.
  int rows_;
  PackedMatrix matrix_;
  DeviceBuffer<float> bias_;
};

}  // namespace

std::shared_ptr<const LinearLayer> make_layer(const DenseLinear& dense, Storage storage, void* stream) {
  const Stream own{&Context::of(dense.gpu), static_cast<cudaStream_t>(stream)};
  const DeviceScope scope(*own.context);
  const RelaxedScope relaxed;
  if (Capture::of(own)) {
    throw InvalidArgument("cannot pack a layer while a graph is being captured; pack it first");
  }
  const auto layer = std::make_shared<Layer>(dense, storage, own);
  own.context->shared<ScratchPool>().add(layer->matrix());
  return layer;
}

}  // namespace halfweight::gpu
