#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "backend/cpu/cpu.h"
#include "backend/cpu/matrix.h"
#include "backend/cpu/multiplier.h"
#include "backend/cpu/tasks.h"
#include "backend/quantized_linear.h"

namespace halfweight::cpu {
namespace {

/// The layers that one thread calls share a multiplier.
Multiplier& multiplier_for(std::int64_t columns) {
  thread_local std::optional<Multiplier> multiplier;
  thread_local std::int64_t widest = 0;
  if (columns > widest) {
    multiplier = Multiplier(*find_kernels(chosen_instruction_set()), kTaskTokens, columns);
    widest = columns;
  }
  return *multiplier;
}

class Layer final : public LinearLayer {
 public:
  Layer(Matrix matrix, std::span<const float> bias) : matrix_(std::move(matrix)), bias_(bias.begin(), bias.end()) {}

  [[nodiscard]] std::string_view layout() const override { return name_of(matrix_.view().codec); }
  [[nodiscard]] std::int64_t bytes() const override { return matrix_.bytes(); }

  void multiply(const Half* x, std::int64_t tokens, Half* out, void* /*stream*/) const override {
    const ProgramThreads threads;
    const MatrixView& view = matrix_.view();
    Multiplier& multiplier = multiplier_for(view.columns);
    std::vector<float> values(std::min(tokens, kTaskTokens) * std::max(view.rows, view.columns));
    for (std::int64_t first = 0; first < tokens; first += kTaskTokens) {
      const std::int64_t count = std::min(kTaskTokens, tokens - first);
      for_each_token(count, [&](std::int64_t t) {
        widen(x + ((first + t) * pitch(view.columns)), view.columns, &values[t * view.columns]);
      });
      multiplier.set_input(values.data(), count, view.columns);
      multiplier.multiply(view, bias_, values.data(), Write::kSet);
      for_each_token(count, [&](std::int64_t t) {
        narrow(&values[t * view.rows], view.rows, out + ((first + t) * pitch(view.rows)));
      });
    }
  }

  void unpack(Half* out, void* /*stream*/) const override {
    const MatrixView& view = matrix_.view();
    run_tasks(view.rows, [&](std::int64_t row) {
      std::vector<float> values(view.columns);
      matrix_.read_row(row, values.data());
      narrow(values.data(), view.columns, out + (row * pitch(view.columns)));
    });
  }

 private:
  void widen(const Half* from, std::int64_t count, float* to) const {
    std::transform(from, from + count, to, [dtype = matrix_.view().dtype](Half x) { return to_float(x, dtype); });
  }
  void narrow(const float* from, std::int64_t count, Half* to) const {
    std::transform(from, from + count, to, [dtype = matrix_.view().dtype](float x) { return to_half(x, dtype); });
  }

  Matrix matrix_;
  std::vector<float> bias_;
};

}  // namespace

std::shared_ptr<const LinearLayer> make_layer(const DenseLinear& dense, Storage storage) {
  const auto read = [&](std::int64_t first_row, std::span<Half> out) {
    std::copy_n(static_cast<const Half*>(dense.weights) + (first_row * dense.columns), out.size(), out.begin());
  };
  return std::make_shared<Layer>(Matrix(dense.rows, dense.columns, dense.dtype, storage, read), dense.bias);
}

std::shared_ptr<const LinearLayer> load_layer(const QuantizedLinear& layer, const TensorSource& tensors) {
  return std::make_shared<Layer>(load_matrix(layer.matrix, tensors, layer.dtype), layer.bias);
}

}  // namespace halfweight::cpu
