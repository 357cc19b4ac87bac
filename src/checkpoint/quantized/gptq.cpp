// GPTQ checkpoints, as AutoGPTQ and GPTQModel write them. Beside the tensors that transposed.h lists:
//
//   .qweight  is [ceil(C B / 32), R], and a word packs consecutive columns of one row, lowest bits first
//   .g_idx    I32 [C], the group of each column, which `desc_act` scatters. The oldest checkpoints lack it.
#include <cstring>
#include <optional>

#include "base/portable.h"
#include "checkpoint/quantized/forms.h"
#include "checkpoint/quantized/transposed.h"

namespace halfweight {
namespace {

constexpr int kWholeRows = -1;

// A word with a 1 in each of its levels.
std::uint32_t ones(LevelType type) { return type == LevelType::kInt4 ? 0x11111111U : 0x01010101U; }

class GptqTensor final : public TransposedTensor {
 public:
  GptqTensor(TensorInfo info, TransposedParts parts, std::shared_ptr<PartCache> cache, std::uint32_t zero_offset)
      : TransposedTensor(std::move(info), std::move(parts), std::move(cache)), zero_offset_(zero_offset) {}

 private:
  void gather(const std::byte* levels, std::int64_t word, std::int64_t first_row, std::int64_t rows,
              WordColumn& out) const override {
    const std::int64_t first = (word * info().shape.front()) + first_row;
    std::memcpy(out.data(), levels + (first * kStoredInt32.bytes), rows * kStoredInt32.bytes);
  }

  // The format `gptq` stores each zero point minus one, and `gptq_v2` stores it as it is. GPTQModel subtracts from the
  // whole word, so a zero point of 0 borrows from the next. Adding to the whole word undoes that too.
  [[nodiscard]] std::uint32_t decode_zero_points(std::uint32_t stored) const override { return stored + zero_offset_; }

  std::uint32_t zero_offset_;
};

// An override in `dynamic` inherits whatever it does not set from `base`.
Scheme read_scheme(const JsonObject& settings, const std::optional<Scheme>& base) {
  return {.type = read_integer_type(settings, "bits", base ? std::optional(bits_of(base->type)) : std::nullopt),
          .group_size = read_group_size(settings, "group_size", base ? base->group_size : kWholeRows),
          .needs_group_index = settings.find<bool>("desc_act").value_or(base && base->needs_group_index)};
}

// The zero points pack as many rows to a word as the levels pack columns, so their shape gives the width.
LevelType packed_type(const TransposedParts& parts, const QuantizationConfig& config) {
  const Extent grid = parts.grid();
  const auto words = [&](LevelType type) { return ceil_div<std::int64_t>(grid.rows, levels_per_word(type)); };
  LevelType type = config.schemes.front().type;
  for (const Scheme& scheme : config.schemes) {
    if (matrix_extent(parts.zero_points).columns != words(type)) type = scheme.type;
  }
  parts.zero_points.require(kStoredInt32, {grid.columns, words(type)});
  return type;
}

}  // namespace

QuantizationConfig read_gptq_config(const JsonObject& section) {
  for (const char* key : {"is_marlin_format", "rotation", "adapter"}) {
    if (section.is_set(key)) section.refuse(key, kNoReader);
  }
  if (read_name(section, "pack_dtype", "int32") != "int32") section.refuse("pack_dtype", kNoReader);
  const char* format_key = section.is_set("format") ? "format" : "checkpoint_format";
  const std::string format = read_name(section, format_key, "gptq");
  if (format != "gptq" && format != "gptq_v2") section.refuse(format_key, kNoReader);
  // GPTQModel obeys one key and transformers the other, and the wrong choice would shift every zero point.
  if (read_name(section, "checkpoint_format", format) != format) {
    section.refuse("checkpoint_format", "but \"format\" names another; remove the one that is wrong");
  }

  const Scheme base = read_scheme(section, std::nullopt);
  QuantizationConfig config{format == "gptq" ? QuantizedLayout::kGptq : QuantizedLayout::kGptqV2, {base}};
  const JsonObject overrides = section.object("dynamic");
  for (const std::string& pattern : overrides.keys()) {
    // A pattern that starts with "-:" leaves its modules unquantized.
    if (!pattern.starts_with("-:")) config.schemes.push_back(read_scheme(overrides.object(pattern), base));
  }
  return config;
}

std::unique_ptr<QuantizedTensor> take_gptq_tensor(Parts& parts, const std::string& module,
                                                  const QuantizedContext& context) {
  TransposedParts stored(parts, module);
  const Extent grid = stored.grid();
  const LevelType type = packed_type(stored, context.config);
  const std::int64_t words = matrix_extent(stored.levels).rows;
  stored.levels.require(kStoredInt32, {words, grid.rows});

  // Only the group index can tell that the last word of a row is partly padding.
  const std::string index = module + ".g_idx";
  Extent matrix{grid.rows, words * levels_per_word(type)};
  if (const auto found = parts.find(index); found != parts.end()) {
    const std::int64_t columns = found->second.info.elements();
    if (ceil_div<std::int64_t>(columns, levels_per_word(type)) == words) matrix.columns = columns;
  }
  const Scheme scheme = match_scheme(context.config, {type}, matrix, grid, stored.scales.info);

  // A symmetric matrix stores zero points too, all at the middle level.
  const std::uint32_t zero_offset = context.config.layout == QuantizedLayout::kGptq ? ones(type) : 0;
  const auto symmetric = static_cast<std::uint8_t>((default_zero_point(type) * ones(type)) - zero_offset);
  const Quantization quantization{type, scheme.group_size, !is_filled_with(stored.zero_points, symmetric),
                                  take_column_order(parts, index, stored.levels.info.name, scheme, matrix.columns)};
  return std::make_unique<GptqTensor>(
      TensorInfo{module + ".weight", context.plain_type, {matrix.rows, matrix.columns}, quantization},
      std::move(stored), context.cache, zero_offset);
}

}  // namespace halfweight
