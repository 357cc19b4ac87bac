#include "model/plan.h"

#include <algorithm>

#include "base/parallel.h"
#include "base/portable.h"

namespace halfweight {
namespace {

// Small enough to spread a staging buffer over many threads, large enough to hide the cost of a read.
constexpr std::int64_t kValuesPerRead = 1 << 18;

struct MatrixOf {
  const Linear& operator()(const Embed& operation) const { return operation.table; }
  const Linear& operator()(const Attend& operation) const { return operation.qkv; }
  const Linear& operator()(const Gate& operation) const { return operation.gate_up; }
  const Linear& operator()(const Project& operation) const { return operation.linear; }
  const Linear& operator()(const Head& operation) const { return operation.linear; }
};

}  // namespace

int Linear::rows() const {
  int total = 0;
  for (const LinearPart& part : parts) total += part.rows;
  return total;
}

void Linear::read_rows(const TensorSource& source, std::int64_t first_row, DType dtype, std::span<Half> out) const {
  const std::int64_t end_row = first_row + (std::ssize(out) / columns);
  const std::int64_t rows_per_read = ceil_div<std::int64_t>(kValuesPerRead, columns);
  std::int64_t part_start = 0;
  for (const LinearPart& part : parts) {
    const std::int64_t from = std::max(first_row, part_start);
    const std::int64_t to = std::clamp(part_start + part.rows, from, std::max(from, end_row));
    parallel_for(ceil_div(to - from, rows_per_read), [&](std::int64_t i) {
      const std::int64_t row = from + (i * rows_per_read);
      source.read_rows(part.weight, part.first_row + row - part_start, dtype,
                       out.subspan((row - first_row) * columns, std::min(rows_per_read, to - row) * columns));
    });
    part_start += part.rows;
  }
}

std::vector<float> Linear::read_bias(const TensorSource& source) const {
  std::vector<float> bias;
  int part_start = 0;
  for (const LinearPart& part : parts) {
    if (!part.bias.empty()) {
      bias.resize(rows());
      const std::vector<float> stored = source.read_vector(part.bias);
      std::copy_n(stored.begin() + part.first_row, part.rows, bias.begin() + part_start);
    }
    part_start += part.rows;
  }
  return bias;
}

const Linear& matrix_of(const Operation& operation) { return std::visit(MatrixOf{}, operation); }

}  // namespace halfweight
