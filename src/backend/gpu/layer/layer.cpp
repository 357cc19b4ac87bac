// A packed matrix that is multiplied between the kernels of another framework, such as PyTorch.
//
// Dependent launch (runtime/launch.cuh) is sound there. Before our kernels await the one ahead of them, they read only
// the weights and the bias: copies of our own, complete before the constructor returns and never written again. They
// touch x, out and scratch afterwards. A kernel that follows either starts when ours has ended, or awaits it likewise.
#include <algorithm>
#include <functional>
#include <utility>

#include "backend/gpu/gpu.h"

#include "backend/gpu/exec/uploader.h"
#include "backend/gpu/kernels/elementwise/elementwise.h"
#include "backend/gpu/layer/scratch_pool.h"
#include "backend/quantized_linear.h"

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

DeviceBuffer<float> upload_bias(std::span<const float> values, cudaStream_t stream) {
  std::vector<float> bias(values.begin(), values.end());
  bias.resize(pitch_of(static_cast<int>(bias.size())));
  return upload(bias, stream);
}

/// Unpacks the first `rows` rows of a matrix that has a `column_order`, with the columns in the model's order.
void expand_reordered(const PackedMatrix& matrix, int rows, Half* out, Stream stream) {
  constexpr int kRowsAtOnce = 16 * format::kTileRows;
  if (Capture::of(stream)) {
    throw InvalidArgument("cannot unpack a layer with reordered columns while a graph is captured; unpack it first");
  }
  const std::vector<std::int32_t> order = download(matrix.column_order.data(), matrix.columns, stream);
  const int pitch = pitch_of(matrix.columns);
  std::vector<std::int32_t> inverse(pitch);
  for (int column = 0; column < matrix.columns; ++column) inverse[order[column]] = column;
  const DeviceBuffer<std::int32_t> places = upload(inverse, stream);
  const DeviceBuffer<Half> stored(static_cast<std::size_t>(std::min(rows, kRowsAtOnce)) * pitch);
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    const int count = std::min(kRowsAtOnce, rows - first);
    launch_expand(matrix, first, count, stored.data(), stream);
    launch_reorder(
        {.x = stored.data(), .order = places.data(), .columns = matrix.columns, .out = row_at(out, first, pitch)},
        count, stream);
    synchronize(stream);  // The kernels are done with `stored` before it is written again or freed.
  }
}

class Layer final : public LinearLayer, public std::enable_shared_from_this<Layer> {
 public:
  Layer(PackedMatrix matrix, int rows, std::span<const float> bias, Stream stream)
      : context_(*stream.context), rows_(rows), matrix_(std::move(matrix)), bias_(upload_bias(bias, stream)) {}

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
    run(0, stream, [&](const GemmRunner&, Stream own) {
      if (matrix_.column_order.size() > 0) return expand_reordered(matrix_, rows_, out, own);
      launch_expand(matrix_, 0, rows_, out, own);
    });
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

/// `source` is a `DenseLinear` or a `QuantizedLinear`, and `pack_on` packs its matrix on a stream.
std::shared_ptr<const LinearLayer> add_layer(const auto& source, int rows, void* stream, const auto& pack_on) {
  const Stream own{&Context::of(source.gpu), static_cast<cudaStream_t>(stream)};
  const DeviceScope scope(*own.context);
  const RelaxedScope relaxed;
  if (Capture::of(own)) {
    throw InvalidArgument("cannot pack a layer while a graph is being captured; pack it first");
  }
  const auto layer = std::make_shared<Layer>(pack_on(own), rows, source.bias, own);
  own.context->shared<ScratchPool>().add(layer->matrix());
  return layer;
}

}  // namespace

std::shared_ptr<const LinearLayer> make_layer(const DenseLinear& dense, Storage storage, void* stream) {
  return add_layer(dense, dense.rows, stream, [&](Stream own) { return pack_padded(dense, storage, own); });
}

std::shared_ptr<const LinearLayer> load_layer(const QuantizedLinear& layer, const TensorSource& tensors, void* stream) {
  return add_layer(layer, layer.matrix.rows(), stream,
                   [&](Stream own) { return Uploader(tensors, layer.dtype, own).packed(layer.matrix); });
}

}  // namespace halfweight::gpu
