// Reads the parts of a `PlannedMatrix` as one matrix.
#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "base/parallel.h"
#include "base/portable.h"
#include "base/text.h"
#include "model/plan.h"

namespace halfweight {
namespace {

// Small enough to spread a staging buffer over many threads, large enough to hide the cost of a read.
constexpr std::int64_t kValuesPerRead = 1 << 18;
// GPTQ and AWQ store matrices transposed, where this many rows fill a cache line.
constexpr std::int64_t kQuantizedRowsPerRead = 128;

// Some rows of one part. `out_row` is where they go among the rows that were asked for.
struct Piece {
  const MatrixPart* part;
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t out_row;
};

// Splits a range of a stack's rows into pieces, and calls `read` for each, on all threads.
void for_each_piece(const PlannedMatrix& matrix, std::int64_t first_row, std::int64_t rows, std::int64_t rows_per_read,
                    const std::function<void(const Piece&)>& read) {
  std::vector<Piece> pieces;
  std::int64_t part_start = 0;
  for (const MatrixPart& part : matrix.parts) {
    const std::int64_t end = std::min(part_start + part.rows, first_row + rows);
    for (std::int64_t row = std::max(first_row, part_start); row < end; row += rows_per_read) {
      pieces.push_back({&part, part.first_row + row - part_start, std::min(rows_per_read, end - row), row - first_row});
    }
    part_start += part.rows;
  }
  parallel_for(std::ssize(pieces), [&](std::int64_t i) { read(pieces[i]); });
}

// Copies a value for each of a part's groups to each of the stack's groups that lies within it.
template <typename Value>
void spread(const std::vector<Value>& values, const Quantization& part, const Quantization& stack, int columns,
            Value* out) {
  if (part.group_size == stack.group_size) {
    std::ranges::copy(values, out);
    return;
  }
  const std::int64_t groups = stack.groups(columns);
  const std::int64_t repeats = part.group_size == 0 ? groups : part.group_size / stack.group_size;
  for (std::size_t row_start = 0; row_start < values.size(); row_start += part.groups(columns)) {
    for (std::int64_t group = 0; group < groups; ++group) *out++ = values[row_start + (group / repeats)];
  }
}

// Widens `stack` so that it also describes the weights of `part` exactly. Returns why it cannot, or else null.
const char* merge(Quantization& stack, const std::optional<Quantization>& part) {
  if (!part) return "only some of the matrices that share its input are quantized";
  if ((stack.type == LevelType::kFp8) != (part->type == LevelType::kFp8)) {
    return "the matrices that share its input mix integers and FP8";
  }
  if (stack.column_order != part->column_order) {
    return "the matrices that share its input order their columns differently";
  }
  if (part->group_size % format::kGroupMultiple != 0) return "its group size is not a multiple of 32";
  // A 4-bit level is also an 8-bit one, if its zero point is stated.
  stack.has_zero_points |= part->has_zero_points || stack.type != part->type;
  if (stack.type != part->type) stack.type = LevelType::kInt8;
  stack.group_size = std::gcd(stack.group_size, part->group_size);
  return nullptr;
}

}  // namespace

void PlannedMatrix::read_rows(const TensorSource& source, std::int64_t first_row, DType dtype,
                              std::span<Half> out) const {
  const auto rows_per_read = ceil_div<std::int64_t>(kValuesPerRead, columns);
  for_each_piece(*this, first_row, std::ssize(out) / columns, rows_per_read, [&](const Piece& piece) {
    const Region region{.first_row = piece.first_row, .rows = piece.rows, .columns = columns};
    source.read_region(piece.part->weight, region, dtype, &out[piece.out_row * columns]);
  });
}

QuantizedRows PlannedMatrix::read_quantized(const TensorSource& source, std::int64_t first_row,
                                            std::int64_t rows) const {
  QuantizedRows out;
  read_quantized(source, first_row, rows, out);
  return out;
}

void PlannedMatrix::read_quantized(const TensorSource& source, std::int64_t first_row, std::int64_t rows,
                                   QuantizedRows& out) const {
  const Quantization& stack = quantization.value();
  const std::int64_t groups = stack.groups(columns);
  out.levels.resize(rows * columns);
  out.scales.resize(rows * groups);
  out.zero_points.resize(stack.has_zero_points ? rows * groups : 0);
  for_each_piece(*this, first_row, rows, kQuantizedRowsPerRead, [&](const Piece& piece) {
    const Quantization& part = source.info(piece.part->weight).quantization.value();
    QuantizedRows read = source.read_quantized(piece.part->weight, piece.first_row, piece.rows);
    std::ranges::copy(read.levels, &out.levels[piece.out_row * columns]);
    spread(read.scales, part, stack, columns, &out.scales[piece.out_row * groups]);
    if (!stack.has_zero_points) return;
    if (!part.has_zero_points) read.zero_points.assign(read.scales.size(), default_zero_point(part.type));
    spread(read.zero_points, part, stack, columns, &out.zero_points[piece.out_row * groups]);
  });
}

std::vector<float> PlannedMatrix::read_bias(const TensorSource& source) const {
  std::vector<float> bias;
  int part_start = 0;
  for (const MatrixPart& part : parts) {
    if (!part.bias.empty()) {
      bias.resize(rows());
      const std::vector<float> stored = source.read_vector(part.bias);
      std::copy_n(stored.begin() + part.first_row, part.rows, bias.begin() + part_start);
    }
    part_start += part.rows;
  }
  return bias;
}

void assign_quantization(Plan& plan, const TensorSource& source, std::vector<std::string>& notices) {
  std::map<std::string_view, std::vector<std::string>> dequantized;
  for (PlannedMatrix& matrix : plan.matrices) {
    std::optional<Quantization> stack;
    for (const MatrixPart& part : matrix.parts) {
      if (!stack) stack = source.info(part.weight).quantization;
    }
    if (!stack) continue;
    const char* obstacle = matrix.is_table() ? "it is a table, whose rows are looked up" : nullptr;
    for (const MatrixPart& part : matrix.parts) {
      if (obstacle == nullptr) obstacle = merge(*stack, source.info(part.weight).quantization);
    }
    if (obstacle == nullptr) {
      matrix.quantization = std::move(stack);
    } else {
      dequantized[obstacle].push_back(matrix.name);
    }
  }
  for (const auto& [obstacle, names] : dequantized) {
    notices.push_back(text(names.front(), " is dequantized to 16 bits as it loads, since ", obstacle,
                           names.size() > 1 ? text("; so are ", names.size() - 1, " more") : ""));
  }
}

}  // namespace halfweight
