#include "compress/quantized_writer.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <iterator>

#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

using format::LevelType;
using format::Quantization;

// The sizes that vLLM's kernels take, from the fewest bits a weight to the most.
constexpr std::array kGroupSizes = {128, 64, 32};
constexpr std::int64_t kLevelsPerWord = 8;

void write_scales(const TensorInfo& part, std::span<const float> scales, CheckpointWriter& writer) {
  if (part.type == kStoredFloat32) {
    writer.write(part.name, std::as_bytes(scales));
    return;
  }
  std::vector<Half> narrow(scales.size());
  convert({.name = part.name, .type = kStoredFloat32}, std::as_bytes(scales), native_dtype(part.type), narrow);
  writer.write(part.name, std::as_bytes(std::span(narrow)));
}

// A word holds the levels of eight consecutive columns, from its lowest bits up.
void write_int4_levels(const TensorInfo& part, std::span<const std::uint8_t> levels, CheckpointWriter& writer) {
  std::vector<std::uint8_t> pairs(levels.size() / 2);
  for (std::size_t i = 0; i < pairs.size(); ++i) pairs[i] = levels[2 * i] | (levels[(2 * i) + 1] << 4U);
  writer.write(part.name, std::as_bytes(std::span(pairs)));
}

// The levels and the scales, and for int4 also the shape.
std::vector<TensorInfo> quantized_parts(const TensorInfo& matrix, const Quantization& quantization) {
  const std::int64_t rows = matrix.shape.at(0);
  const std::int64_t columns = matrix.shape.at(1);
  const std::int64_t groups = quantization.groups(static_cast<int>(columns));
  const TensorInfo scales{.name = matrix.name + "_scale", .type = matrix.type, .shape = {rows, groups}};
  if (quantization.type == LevelType::kFp8) {
    return {{.name = matrix.name, .type = kStoredFp8, .shape = matrix.shape}, scales};
  }
  return {{.name = matrix.name + "_packed", .type = kStoredInt32, .shape = {rows, columns / kLevelsPerWord}},
          scales,
          {.name = matrix.name + "_shape", .type = kStoredInt64, .shape = {2}}};
}

// It declares no quantized activations, so other engines compute the model that was measured here.
std::string quantization_config(const Quantization& quantization, std::span<const std::string> plain_modules) {
  const bool is_fp8 = quantization.type == LevelType::kFp8;
  const std::string format = json_string(is_fp8 ? "float-quantized" : "pack-quantized");
  const std::string weights =
      is_fp8 ? R"("type":"float","num_bits":8,"strategy":"channel")"
             : text(R"("type":"int","num_bits":4,"strategy":"group","group_size":)", quantization.group_size);
  std::string ignore;
  for (const std::string& name : plain_modules) ignore += text(ignore.empty() ? "" : ",", json_string(name));
  return text(R"({"quant_method":"compressed-tensors","quantization_status":"compressed","format":)", format,
              R"(,"config_groups":{"group_0":{"targets":["Linear"],"format":)", format, R"(,"weights":{)", weights,
              R"(,"symmetric":true,"dynamic":false}}},"ignore":[)", ignore, "]}");
}

// The rows of `tensor`, which has `columns` columns, that belong to one of its parts.
format::QuantizedRows rows_of(const format::QuantizedRows& tensor, const MatrixPart& part, std::int64_t columns,
                              std::int64_t groups) {
  format::QuantizedRows own;
  own.levels.resize(part.rows * columns);
  own.scales.resize(part.rows * groups);
  for (std::int64_t i = 0; i < part.rows; ++i) {
    const std::int64_t row = part.first_row + (i * part.row_stride);
    std::copy_n(&tensor.levels[row * columns], columns, &own.levels[i * columns]);
    std::copy_n(&tensor.scales[row * groups], groups, &own.scales[i * groups]);
  }
  return own;
}

}  // namespace

Quantization choose_quantization(Values values, int group_size, std::span<const int> widths) {
  if (values == Values::kFp8) {
    if (group_size == 0) return {.type = LevelType::kFp8};
    throw InvalidArgument(text("--group-size is ", group_size, ", but fp8 has one scale for each row; leave it out"));
  }
  if (values != Values::kInt4) throw InvalidArgument("only int4 and fp8 values can be written; choose one of those");
  if (group_size != 0 && std::ranges::count(kGroupSizes, group_size) == 0) {
    throw InvalidArgument(text("--group-size is ", group_size, "; give 128, 64 or 32"));
  }
  int largest = kGroupSizes.front();
  for (const int width : widths) {
    if (width % kGroupSizes.back() != 0) {
      throw InvalidArgument(text("the model has a matrix of ", width, " columns, but int4 needs a multiple of ",
                                 kGroupSizes.back(), "; use `halfweight quantize --values fp8`"));
    }
    while (width % largest != 0) largest /= 2;
  }
  if (group_size > largest) {
    throw InvalidArgument(text("--group-size is ", group_size, ", which does not divide the width of every matrix of ",
                               "this model; give ", largest, ", or leave it out"));
  }
  return {.type = LevelType::kInt4, .group_size = group_size != 0 ? group_size : largest};
}

std::string pattern_of_last_name(const std::string& module) {
  return text("re:.*", module.substr(module.rfind('.') + 1), "$");
}

QuantizedTensors::QuantizedTensors(const Checkpoint& source, QuantizedLayers layers, ExpertMoves experts)
    : quantization_(std::move(layers.quantization)), moves_(std::move(experts.routers_and_biases)) {
  if (!experts.weights.empty()) layers.plain_modules.push_back(pattern_of_last_name(experts.router));
  packing_ = {.config = quantization_config(quantization_, layers.plain_modules),
              .has_foreign_experts = !experts.loads_in_transformers};
  list_moves(moves_, packing_);
  for (const MovedPart& move : experts.weights) add(move.from, move.target);
  for (const std::string& name : layers.matrices) {
    const TensorInfo& tensor = source.info(name);
    if (!matrices_.contains(name)) add({.weight = name, .rows = static_cast<int>(tensor.shape.at(0))}, tensor);
  }
}

void QuantizedTensors::add(const MatrixPart& place, const TensorInfo& target) {
  matrices_[place.weight][place.first_row] = {place, target};
  std::ranges::move(quantized_parts(target, quantization_), std::back_inserter(packing_.parts[place.weight]));
}

std::vector<MatrixPart> QuantizedTensors::matrices_in(const std::string& tensor) const {
  std::vector<MatrixPart> places;
  for (const auto& [first_row, matrix] : matrices_.at(tensor)) places.push_back(matrix.first);
  return places;
}

void QuantizedTensors::write(const MatrixPart& place, const format::QuantizedRows& rows,
                             CheckpointWriter& writer) const {
  const TensorInfo& matrix = matrices_.at(place.weight).at(place.first_row).second;
  const std::vector<TensorInfo> parts = quantized_parts(matrix, quantization_);
  write_scales(parts[1], rows.scales, writer);
  if (quantization_.type == LevelType::kFp8) {
    writer.write(parts[0].name, std::as_bytes(std::span(rows.levels)));
    return;
  }
  write_int4_levels(parts[0], rows.levels, writer);
  writer.write(parts[2].name, std::as_bytes(std::span(matrix.shape)));
}

void write_quantized_copy(const std::filesystem::path& model, const std::filesystem::path& output,
                          const QuantizedLayers& layers,
                          const std::function<format::QuantizedRows(const std::string&)>& levels_of) {
  const Checkpoint source(model);
  const auto is_fused = [&](const std::string& name) { return source.info(name).shape.size() > 2; };
  const QuantizedTensors tensors(source, layers,
                                 std::ranges::any_of(layers.matrices, is_fused)
                                     ? moves_to_separate_experts(open_checkpoint(model, DType::kAuto))
                                     : ExpertMoves{});
  CheckpointWriter writer(source, output, {}, tensors.packing());
  for (const TensorInfo* tensor : source.tensors()) {
    if (!tensors.packing().parts.contains(tensor->name)) writer.copy(*tensor);
  }
  write_moves(tensors.moves(), source, writer);
  for (const std::string& name : layers.matrices) {
    const format::QuantizedRows whole = levels_of(name);
    const std::vector<MatrixPart> places = tensors.matrices_in(name);
    const std::int64_t rows = std::ssize(places) * places.front().rows;
    for (const MatrixPart& place : places) {
      tensors.write(place, rows_of(whole, place, std::ssize(whole.levels) / rows, std::ssize(whole.scales) / rows),
                    writer);
    }
  }
  writer.publish();
}

}  // namespace halfweight
