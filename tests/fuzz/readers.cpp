#include "fuzz/readers.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "checkpoint/checkpoint.h"
#include "halfweight/error.h"
#include "model/families/families.h"
#include "model/model.h"

namespace halfweight::fuzz {
namespace {

constexpr std::size_t kMaxMessageLength = 1000;

void expect(bool holds, std::string_view promise, std::string_view subject = "") {
  if (holds) return;
  std::cerr << "broken promise: " << promise << ": " << subject << '\n';
  std::abort();
}

void expect_line(std::string_view message) {
  expect(!message.empty() && message.size() <= kMaxMessageLength, "a message is short", message);
  unsigned char last = 0;
  for (const unsigned char letter : message) {
    expect(letter >= ' ' && letter != 0x7F && (last != 0xC2 || letter >= 0xA0), "a message is printable", message);
    last = letter;
  }
}

template <typename... Types>
void find_as(const JsonObject& object, const std::string& key) {
  (is_accepted([&] { return object.find<Types>(key); }), ...);
}

void read_members(const JsonObject& object) {
  for (const std::string& key : object.keys()) {
    expect(object.contains(key), "a listed key is there", key);
    find_as<bool, std::int64_t, double, std::string, std::vector<std::int64_t>, std::vector<std::string>>(object, key);
    if (object.is_set(key)) is_accepted([&] { read_members(object.object(key)); });
  }
}

// Returns the weights that the rows stand for.
std::vector<float> check_quantized(const Quantization& quantization, const QuantizedRows& rows, int columns) {
  const std::size_t groups = rows.levels.size() / columns * quantization.groups(columns);
  expect(rows.scales.size() == groups, "each group has a scale");
  expect(rows.zero_points.size() == (quantization.has_zero_points ? groups : 0),
         "each group has a zero point, or none");
  const auto fits = [&](std::uint8_t level) { return level >> bits_of(quantization.type) == 0; };
  expect(std::ranges::all_of(rows.levels, fits) && std::ranges::all_of(rows.zero_points, fits),
         "levels fit their type");
  std::vector<std::int32_t> order = quantization.column_order;
  std::ranges::sort(order);
  for (int i = 0; !order.empty() && i < columns; ++i) expect(order.at(i) == i, "the order has each column once");
  return dequantize(quantization, rows, columns);
}

void read_tensor(const Checkpoint& checkpoint, const TensorInfo& info) {
  const std::int64_t count = info.elements();
  const std::vector<std::byte> whole = checkpoint.read_stored(info.name);
  expect(std::ssize(whole) == info.bytes(), "a tensor has the bytes of its shape", info.name);
  std::vector<std::byte> middle(count / 2 * info.type.bytes);
  checkpoint.read_stored(info.name, count / 3, middle);
  expect(std::ranges::equal(middle, std::span(whole).subspan(count / 3 * info.type.bytes, middle.size())),
         "a piece is part of the whole", info.name);

  const std::vector<float> values = checkpoint.read_vector(info.name);
  expect(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }), "values are finite", info.name);
  if (count == 0) return;
  const std::int64_t columns = info.shape.empty() ? 1 : info.shape.back();
  const std::int64_t first_row = count / columns / 2;
  if (info.quantization) {
    const QuantizedRows rows = checkpoint.read_quantized(info.name, first_row, (count / columns) - first_row);
    expect(std::ranges::equal(check_quantized(*info.quantization, rows, static_cast<int>(columns)),
                              std::span(values).subspan(first_row * columns)),
           "levels stand for the values", info.name);
  }
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    std::vector<Half> rows(count - (first_row * columns));
    checkpoint.read_rows(info.name, first_row, dtype, rows);
    expect(std::ranges::equal(rows, std::span(values).last(rows.size()), {}, {},
                              [&](float value) { return to_half(value, dtype); }),
           "rows are the values, rounded", info.name);
  }
}

void check_rope(const Rope& rope, int head_dim, int positions) {
  expect(2 * std::ssize(rope.frequencies) <= head_dim, "RoPE stays within a head");
  expect(std::isnormal(rope.scale), "constants are normal numbers");
  for (const float frequency : rope.frequencies) {
    expect(std::isfinite(frequency * static_cast<float>(positions)), "every angle is finite");
  }
}

void check_decoder(const Decoder& decoder) {
  expect(decoder.heads % decoder.kv_heads == 0, "heads come in whole groups");
  expect(std::isnormal(decoder.norm_epsilon), "constants are normal numbers");
  for (const Rope& rope : decoder.ropes) check_rope(rope, decoder.head_dim, decoder.max_positions);
  if (const std::optional<LongContext>& longer = decoder.long_context) {
    check_rope(longer->rope(longer->max_positions), decoder.head_dim, longer->max_positions);
  }
  for (const Layer& layer : decoder.layers) {
    expect(layer.rope < decoder.ropes.size(), "a layer's RoPE exists");
    expect(!layer.has_experts || decoder.mixture.chosen <= decoder.mixture.experts, "the chosen experts exist");
  }
}

}  // namespace

bool is_accepted(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    expect_line(error.what());
    return false;
  }
}

void read_json(std::string_view text) {
  is_accepted([&] {
    const JsonObject object = JsonObject::parse(text, "input");
    read_members(object);
    const std::string saved = object.patched(JsonObject::parse("{}", "patch"));
    expect(JsonObject::parse(saved, "saved").keys() == object.keys(), "saving keeps the keys", saved);
  });
}

void read_checkpoint(const std::filesystem::path& folder) {
  is_accepted([&] {
    const Checkpoint checkpoint(folder);
    for (const TensorInfo* info : checkpoint.tensors()) is_accepted([&] { read_tensor(checkpoint, *info); });
  });
}

void read_model(const std::filesystem::path& folder) {
  is_accepted([&] {
    const JsonObject config = read_config(folder);
    declares_encodings(config);
    check_decoder(describe_decoder(config));

    const Model model = open_model(folder, DType::kAuto);
    const Plan& plan = model.plan;
    std::ranges::for_each(model.notices, expect_line);
    for (const Token id : model.eos_token_ids) expect(id >= 0 && id < plan.vocab_size, "tokens are in the vocabulary");
    expect(block_plans(plan).size() == plan.blocks.size(), "each block has a plan of its own");
    for (const PlannedMatrix& matrix : plan.matrices) {
      expect(matrix.rows() > 0 && matrix.columns > 0, "no matrix is empty");
      std::vector<Half> values(std::int64_t{matrix.rows()} * matrix.columns);
      matrix.read_rows(*model.tensors, 0, plan.dtype, values);
      if (matrix.quantization) {
        const QuantizedRows rows = matrix.read_quantized(*model.tensors, 0, matrix.rows());
        expect(std::ranges::equal(values, check_quantized(*matrix.quantization, rows, matrix.columns), {}, {},
                                  [&](float value) { return to_half(value, plan.dtype); }),
               "a stack's levels stand for its rows", matrix.name);
      }
      const std::vector<float> bias = matrix.read_bias(*model.tensors);
      expect(bias.empty() || std::ssize(bias) == matrix.rows(), "a bias has a value for each row");
    }
  });
}

}  // namespace halfweight::fuzz
