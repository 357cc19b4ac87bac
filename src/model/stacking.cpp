// Reads the parts of a `PlannedMatrix` as one matrix.
#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "base/parallel.h"
#include "base/portable.h"
#include "base/text.h"
#include "checkpoint/strided_copy.h"
#include "model/plan.h"

namespace halfweight {
namespace {

// Small enough to spread a staging buffer over many threads, large enough to hide the cost of a read.
constexpr std::int64_t kValuesPerRead = 1 << 18;
// GPTQ and AWQ store matrices transposed, where this many rows fill a cache line.
constexpr std::int64_t kQuantizedRowsPerRead = 128;

// A cache line of a transposed read's output has a value from each of this many stored rows.
constexpr std::int64_t kStoredRowsPerTransposition = 32;

// Some rows of one part. `first_row` is counted in the part's tensor. `out_row` is where they go among the rows that
// were asked for.
struct Piece {
  const MatrixPart* part;
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t out_row;

  // The rows of the tensor from its first row to its last.
  [[nodiscard]] std::int64_t span() const { return ((rows - 1) * part->row_stride) + 1; }
};

// Splits a range of a stack's rows into pieces.
std::vector<Piece> pieces_of(const PlannedMatrix& matrix, std::int64_t first_row, std::int64_t rows,
                             std::int64_t rows_per_read) {
  std::vector<Piece> pieces;
  std::int64_t part_start = 0;
  for (const MatrixPart& part : matrix.parts) {
    const std::int64_t end = std::min(part_start + part.rows, first_row + rows);
    for (std::int64_t row = std::max(first_row, part_start); row < end; row += rows_per_read) {
      pieces.push_back({&part, part.first_row + ((row - part_start) * part.row_stride),
                        std::min(rows_per_read, end - row), row - first_row});
    }
    part_start += part.rows;
  }
  return pieces;
}

void for_each_piece(const std::vector<Piece>& pieces, const std::function<void(const Piece&)>& read) {
  parallel_for(std::ssize(pieces), [&](std::int64_t i) { read(pieces[i]); });
}

// `values` has the piece's span of rows. Leaves only the piece's own rows.
template <typename Value>
void keep_own_rows(const Piece& piece, std::vector<Value>& values) {
  const std::int64_t width = std::ssize(values) / piece.span();
  for (std::int64_t row = 1; piece.part->row_stride > 1 && row < piece.rows; ++row) {
    std::copy_n(values.begin() + (row * piece.part->row_stride * width), width, values.begin() + (row * width));
  }
  values.resize(piece.rows * width);
}

// Each stored row of an expert is a column of the result. Threads share those out, since a piece needs them all.
void read_transposed(const TensorSource& source, const std::vector<Piece>& pieces, std::int64_t columns, DType dtype,
                     std::span<Half> out) {
  const std::int64_t bands = ceil_div(columns, kStoredRowsPerTransposition);
  parallel_for(std::ssize(pieces) * bands, [&](std::int64_t task) {
    const Piece& piece = pieces[task / bands];
    const std::int64_t first_column = task % bands * kStoredRowsPerTransposition;
    const std::int64_t expert_rows = source.info(piece.part->weight).shape.back();
    const Region region{.first_row = (piece.first_row / expert_rows * columns) + first_column,
                        .rows = std::min(kStoredRowsPerTransposition, columns - first_column),
                        .first_column = piece.first_row % expert_rows,
                        .columns = piece.span()};
    std::vector<Half> stored(region.rows * region.columns);
    source.read_region(piece.part->weight, region, dtype, stored.data());
    copy_strided({std::as_bytes(std::span(stored)).data(), piece.part->row_stride, region.columns},
                 {std::as_writable_bytes(out.subspan((piece.out_row * columns) + first_column)).data(), columns},
                 piece.rows, region.rows, sizeof(Half));
  });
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

// Returns why a back end cannot run a matrix of this role as it is quantized, or else null.
const char* obstacle_in_role(const PlannedMatrix& matrix, const Quantization& quantization) {
  if (matrix.is_table()) return "it is a table, whose rows are looked up";
  if (matrix.role == MatrixRole::kRouter) return "it is a router";
  if (matrix.holds_experts() && !quantization.column_order.empty()) return "its experts reorder their columns";
  if (matrix.parts.front().layout == TensorLayout::kExpertsTransposed) return "its experts are stored transposed";
  return nullptr;
}

}  // namespace

void PlannedMatrix::read_rows(const TensorSource& source, std::int64_t first_row, DType dtype,
                              std::span<Half> out) const {
  const std::int64_t rows = std::ssize(out) / columns;
  if (parts.front().layout == TensorLayout::kExpertsTransposed) {
    read_transposed(source, pieces_of(*this, first_row, rows, rows), columns, dtype, out);
    return;
  }
  const auto rows_per_read = ceil_div<std::int64_t>(kValuesPerRead, columns);
  for_each_piece(pieces_of(*this, first_row, rows, rows_per_read), [&](const Piece& piece) {
    const Region region{.first_row = piece.first_row, .rows = piece.span(), .columns = columns};
    Half* const to = &out[piece.out_row * columns];
    if (piece.part->row_stride == 1) return source.read_region(piece.part->weight, region, dtype, to);
    std::vector<Half> values(region.rows * columns);
    source.read_region(piece.part->weight, region, dtype, values.data());
    keep_own_rows(piece, values);
    std::ranges::copy(values, to);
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
  for_each_piece(pieces_of(*this, first_row, rows, kQuantizedRowsPerRead), [&](const Piece& piece) {
    const Quantization& part = source.info(piece.part->weight).quantization.value();
    QuantizedRows read = source.read_quantized(piece.part->weight, piece.first_row, piece.span());
    keep_own_rows(piece, read.levels);
    keep_own_rows(piece, read.scales);
    keep_own_rows(piece, read.zero_points);
    std::ranges::copy(read.levels, &out.levels[piece.out_row * columns]);
    spread(read.scales, part, stack, columns, &out.scales[piece.out_row * groups]);
    if (!stack.has_zero_points) return;
    if (!part.has_zero_points) read.zero_points.assign(read.scales.size(), default_zero_point(part.type));
    spread(read.zero_points, part, stack, columns, &out.zero_points[piece.out_row * groups]);
  });
}

std::vector<float> PlannedMatrix::read_bias(const TensorSource& source) const {
  std::vector<float> bias;
  std::string_view stored_name;
  std::vector<float> stored;
  int part_start = 0;
  for (const MatrixPart& part : parts) {
    if (!part.bias.empty()) {
      if (bias.empty()) bias.resize(rows());
      if (std::exchange(stored_name, part.bias) != part.bias) stored = source.read_vector(part.bias);
      for (int row = 0; row < part.rows; ++row)
        bias[part_start + row] = stored[part.first_row + (row * part.row_stride)];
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
    const char* obstacle = obstacle_in_role(matrix, *stack);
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
