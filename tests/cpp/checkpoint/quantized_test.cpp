#include <gmock/gmock.h>

#include <functional>
#include <random>

#include "base/parallel.h"
#include "format/quantized_samples.h"
#include "support/errors.h"
#include "support/temp_folder.h"
#include "support/tensor_edits.h"

namespace halfweight {
namespace {

using test::QuantizedSample;
using test::RawTensors;
using testing::HasSubstr;

enum class Stored : std::uint8_t { kPacked, kBytes, kGptq, kGptqV2, kAwq };

// A tensor of `height` x `width` elements, each of which holds the low bytes of `element(i, j)`.
test::RawTensor grid_tensor(ElementType type, std::int64_t height, std::int64_t width,
                            const std::function<std::int64_t(int, int)>& element) {
  test::RawTensor tensor{type, {height, width}};
  for (int i = 0; i < height; ++i) {
    for (int j = 0; j < width; ++j) {
      const std::int64_t value = element(i, j);
      std::ranges::copy(std::as_bytes(std::span(&value, 1)).first(type.bytes), std::back_inserter(tensor.bytes));
    }
  }
  return tensor;
}

// A slow statement of how each layout stores a sample, as the module "m".
struct SlowWriter {
  const QuantizedSample& sample;
  const Quantization& quantization = sample.quantization;
  format::QuantizedView view = view_of(quantization, sample.stored, sample.columns);
  int bits = bits_of(quantization.type);
  int per_word = 32 / bits;

  [[nodiscard]] int place(int column) const {
    const std::vector<std::int32_t>& order = quantization.column_order;
    return order.empty() ? column : static_cast<int>(std::ranges::find(order, column) - order.begin());
  }
  [[nodiscard]] int level(int row, int column) const { return view.level(row, place(column)); }
  [[nodiscard]] int zero(int row, int group) const { return view.grid(row, group).zero_point; }
  [[nodiscard]] std::int32_t scale(int row, int group) const {
    return std::bit_cast<std::int32_t>(view.grid(row, group).scale);
  }
  // Word `index` of the `count` values that `value` gives.
  [[nodiscard]] std::int64_t word(int index, int count, const std::function<int(int)>& value) const {
    std::int64_t packed = 0;
    for (int i = 0; i < per_word && (index * per_word) + i < count; ++i) {
      packed |= std::int64_t{value((index * per_word) + i)} << (i * bits);
    }
    return packed;
  }
  [[nodiscard]] test::RawTensor group_index() const {
    test::RawTensor index =
        grid_tensor(kStoredInt32, 1, view.columns, [&](int, int column) { return place(column) / view.group_columns; });
    index.shape = {view.columns};
    return index;
  }

  [[nodiscard]] RawTensors row_major(bool packed) const {
    const int rows = view.rows;
    const int middle = default_zero_point(view.type);
    RawTensors out;
    out["m.weight_scale"] = grid_tensor(kStoredFloat32, rows, view.groups(), [&](int i, int j) { return scale(i, j); });
    if (!quantization.column_order.empty()) out["m.weight_g_idx"] = group_index();
    if (packed) {
      out["m.weight_shape"] = grid_tensor(kStoredInt64, 1, 2, [&](int, int j) { return j == 0 ? rows : view.columns; });
      out["m.weight_shape"].shape = {2};
      out["m.weight_packed"] = grid_tensor(kStoredInt32, rows, ceil_div(view.columns, per_word), [&](int i, int j) {
        return word(j, view.columns, [&](int column) { return level(i, column); });
      });
      out["m.weight_zero_point"] =
          grid_tensor(kStoredInt32, ceil_div(rows, per_word), view.groups(),
                      [&](int i, int j) { return word(i, rows, [&](int row) { return zero(row, j); }); });
    } else {
      out["m.weight"] = grid_tensor(view.type == LevelType::kFp8 ? kStoredFp8 : kStoredInt8, rows, view.columns,
                                    [&](int i, int j) { return level(i, j) - middle; });
      out["m.weight_zero_point"] =
          grid_tensor(kStoredInt8, rows, view.groups(), [&](int i, int j) { return zero(i, j) - middle; });
    }
    if (!quantization.has_zero_points) out.erase("m.weight_zero_point");
    return out;
  }

  [[nodiscard]] RawTensors transposed(Stored layout) const {
    const int rows = view.rows;
    const bool awq = layout == Stored::kAwq;
    const auto row_at = [&](int i) { return awq ? (i / 8 * 8) + (i % 4 * 2) + (i % 8 / 4) : i; };
    const std::int64_t offset = layout == Stored::kGptq ? word(0, per_word, [](int) { return 1; }) : 0;
    RawTensors out;
    out["m.scales"] = grid_tensor(kStoredFloat32, view.groups(), rows, [&](int i, int j) { return scale(j, i); });
    out["m.qzeros"] = grid_tensor(kStoredInt32, view.groups(), ceil_div(rows, per_word), [&](int i, int j) {
      return word(j, rows, [&](int row) { return zero(row_at(row), i); }) - offset;
    });
    if (awq) {
      out["m.qweight"] = grid_tensor(kStoredInt32, view.columns, rows / 8, [&](int i, int j) {
        return word(j, rows, [&](int row) { return level(row_at(row), i); });
      });
    } else {
      out["m.g_idx"] = group_index();
      out["m.qweight"] = grid_tensor(kStoredInt32, ceil_div(view.columns, per_word), rows, [&](int i, int j) {
        return word(i, view.columns, [&](int column) { return level(j, column); });
      });
    }
    return out;
  }

  [[nodiscard]] RawTensors tensors(Stored layout) const {
    return layout <= Stored::kBytes ? row_major(layout == Stored::kPacked) : transposed(layout);
  }

  [[nodiscard]] std::string config(Stored layout) const {
    const int size = quantization.group_size == 0 ? -1 : quantization.group_size;
    const bool ordered = !quantization.column_order.empty();
    if (layout > Stored::kBytes) {
      return text(std::boolalpha, R"({"quant_method":")", layout == Stored::kAwq ? "awq" : "gptq", R"(","bits":)", bits,
                  R"(,"group_size":)", size, R"(,"desc_act":)", ordered,
                  layout == Stored::kGptqV2 ? R"(,"checkpoint_format":"gptq_v2"})" : "}");
    }
    return text(std::boolalpha, R"({"quant_method":"compressed-tensors","format":")",
                layout == Stored::kPacked ? "pack" : "naive",
                R"(-quantized","config_groups":{"g":{"weights":{"type":")",
                view.type == LevelType::kFp8 ? "float" : "int", R"(","num_bits":)", bits, R"(,"group_size":)", size,
                R"(,"symmetric":)", !quantization.has_zero_points, R"(,"actorder":)", ordered, "}}}}");
  }
};

class QuantizedReaderTest : public testing::Test {
 protected:
  void write_config(const std::string& section) const {
    test::write_file(folder.path() / kConfigName, R"({"quantization_config":)" + section + "}");
  }

  void check_every_range(const QuantizedSample& sample, Stored layout) {
    SCOPED_TRACE(text(sample.name, ", layout ", static_cast<int>(layout), ", ", bits_of(sample.quantization.type)));
    write_config(SlowWriter{sample}.config(layout));
    test::write_tensors(folder.path(), SlowWriter{sample}.tensors(layout));
    const Checkpoint checkpoint(folder.path());
    ASSERT_EQ(checkpoint.tensors().size(), 1);
    const Quantization& found = checkpoint.info("m.weight").quantization.value();
    EXPECT_EQ(found.type, sample.quantization.type);
    EXPECT_EQ(found.groups(sample.columns), sample.quantization.groups(sample.columns));
    const std::vector<float> weights = sample.weights();
    ASSERT_TRUE(checkpoint.read_vector("m.weight") == weights);

    parallel_for(4, [&](std::int64_t seed) {
      std::mt19937 random(seed + weights.size());
      const auto first = static_cast<std::int64_t>(random() % sample.rows);
      const auto rows = static_cast<std::int64_t>(random() % (sample.rows - first + 1));
      const std::span expected = std::span(weights).subspan(first * sample.columns, rows * sample.columns);
      const QuantizedRows read = checkpoint.read_quantized("m.weight", first, rows);
      EXPECT_TRUE(std::ranges::equal(dequantize(found, read, sample.columns), expected));
      std::vector<Half> halves(expected.size());
      checkpoint.read_rows("m.weight", first, DType::kFloat16, halves);
      EXPECT_TRUE(std::ranges::equal(halves, expected, {}, {}, [](float w) { return to_half(w, DType::kFloat16); }));
    });
  }

  // The error from reading a matrix of 16 x 64, in groups of 32, after `damage` has changed its tensors.
  std::string error_after(Stored layout, LevelType type, const std::function<void(RawTensors&)>& damage) {
    QuantizedSample sample = test::quantized_sample({type, 32, type != LevelType::kFp8}, 16, 64, DType::kFloat16);
    if (layout != Stored::kAwq) sample.shuffle_columns();
    RawTensors tensors = SlowWriter{sample}.tensors(layout);
    damage(tensors);
    write_config(SlowWriter{sample}.config(layout));
    test::write_tensors(folder.path(), tensors);
    return test::error_of([&] { return Checkpoint(folder.path()).read_quantized("m.weight", 0, 16); });
  }

  std::string config_error(const std::string& section) {
    write_config(section);
    return test::error_of([&] { read_config(folder.path()); });
  }

  test::TempFolder folder;
};

// Overwrites the start of a tensor.
template <typename Value>
auto put_first(const std::string& name, Value value) {
  return [=](RawTensors& tensors) {
    std::ranges::copy(std::as_bytes(std::span(&value, 1)), tensors.at(name).bytes.begin());
  };
}

TEST_F(QuantizedReaderTest, AnyRangeOfAnyShapeHasTheStoredWeights) {
  std::mt19937 random(1);
  for (const Stored layout : {Stored::kPacked, Stored::kBytes, Stored::kGptq, Stored::kGptqV2, Stored::kAwq}) {
    for (const LevelType type : {LevelType::kInt4, LevelType::kInt8, LevelType::kFp8}) {
      if (type == LevelType::kFp8 && layout != Stored::kBytes) continue;
      if (type != LevelType::kInt4 && layout == Stored::kAwq) continue;
      for (const test::QuantizedKind& kind : test::every_kind(type)) {
        const int rows = round_up(1 + static_cast<int>(random() % 280), layout == Stored::kAwq ? 8 : 1);
        QuantizedSample sample =
            test::quantized_sample(kind, rows, 1 + static_cast<int>(random() % 300), DType::kFloat16);
        if (layout != Stored::kAwq && random() % 3 == 0) sample.shuffle_columns();
        check_every_range(sample, layout);
      }
    }
  }
}

TEST_F(QuantizedReaderTest, ATransposedMatrixOfSeveralMegabytesIsReadByAllThreads) {
  check_every_range(test::quantized_sample({LevelType::kInt8, 128}, 2100, 1024, DType::kFloat16), Stored::kGptq);
}

TEST_F(QuantizedReaderTest, SymmetricGptqInNaturalOrderNeedsNeitherZeroPointsNorAnOrder) {
  for (const Stored layout : {Stored::kGptq, Stored::kGptqV2, Stored::kAwq}) {
    const QuantizedSample sample = test::quantized_sample({LevelType::kInt4, 32}, 16, 64, DType::kFloat16);
    check_every_range(sample, layout);
    EXPECT_TRUE(Checkpoint(folder.path()).info("m.weight").quantization == sample.quantization);
  }
}

TEST_F(QuantizedReaderTest, AZeroPointOfZeroIsKeptInEveryLayout) {
  for (const Stored layout : {Stored::kPacked, Stored::kBytes, Stored::kGptq, Stored::kGptqV2}) {
    for (const int rows : {1, 9}) {
      QuantizedSample sample = test::quantized_sample({LevelType::kInt4, 32, true}, rows, 64, DType::kFloat16);
      std::ranges::fill(sample.stored.zero_points, 0);
      check_every_range(sample, layout);
    }
  }
}

TEST_F(QuantizedReaderTest, APartThatIsMissingOrHasAnotherShapeOrTypeIsNamed) {
  for (const Stored layout : {Stored::kPacked, Stored::kBytes, Stored::kGptq, Stored::kAwq}) {
    std::vector<std::string> names;
    ASSERT_EQ(error_after(layout, LevelType::kInt4,
                          [&](const RawTensors& tensors) {
                            for (const auto& [name, tensor] : tensors) names.push_back(name);
                          }),
              "");
    for (const std::string& name : names) {
      SCOPED_TRACE(name);
      const auto error = [&](const auto& damage) { return error_after(layout, LevelType::kInt4, damage); };
      // Without these two, nothing marks the module as quantized, and a model that needs its weight names that.
      if (name != "m.qweight" && (name != "m.weight_scale" || layout != Stored::kBytes)) {
        EXPECT_THAT(error([&](RawTensors& tensors) { tensors.erase(name); }), HasSubstr("but not \"m."));
      }
      EXPECT_THAT(error([&](RawTensors& tensors) {
                    tensors[name].shape.front() *= 3;
                    tensors[name].bytes.resize(3 * tensors[name].bytes.size());
                  }),
                  HasSubstr("tensor \"m."));
      EXPECT_THAT(error([&](RawTensors& tensors) {
                    const int bytes = tensors[name].type.bytes;
                    tensors[name].type = *find_element_type(text("U", 8 * bytes));
                  }),
                  HasSubstr(shown(name)));
    }
  }
}

TEST_F(QuantizedReaderTest, AValueThatCannotBeRightIsNamed) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const auto error = [&](Stored layout, const auto& damage) { return error_after(layout, LevelType::kInt4, damage); };
  EXPECT_THAT(error(Stored::kAwq, put_first("m.scales", kInfinity)), HasSubstr("m.scales\" holds a NaN"));
  EXPECT_THAT(error(Stored::kPacked, put_first("m.weight_scale", std::nanf(""))), HasSubstr("scale\" holds a NaN"));
  EXPECT_THAT(error(Stored::kGptq, put_first("m.scales", 3e38F)), HasSubstr("m.weight\" has a scale that"));
  EXPECT_THAT(error(Stored::kBytes, put_first("m.weight", char{8})), HasSubstr("m.weight\" holds a value that"));
  EXPECT_THAT(error(Stored::kBytes, put_first("m.weight_zero_point", char{9})), HasSubstr("does not fit 4 bits"));
  EXPECT_THAT(error(Stored::kGptq, put_first("m.g_idx", 2)), HasSubstr("m.g_idx\" puts column 0 in group 2"));
  EXPECT_THAT(error(Stored::kPacked, put_first("m.weight_g_idx", -1)), HasSubstr("in group -1"));
  EXPECT_THAT(error(Stored::kGptq, put_first("m.g_idx", std::array<int, 33>{})), HasSubstr("too many columns"));
  EXPECT_THAT(error(Stored::kPacked, put_first("m.weight_shape", -1L)), HasSubstr("m.weight_shape"));
  for (const std::uint8_t nan : {0x7F, 0xFF}) {
    EXPECT_THAT(error_after(Stored::kBytes, LevelType::kFp8, put_first("m.weight", nan)), HasSubstr("holds a NaN"));
  }
}

TEST_F(QuantizedReaderTest, TensorsAreRefusedUnlessTheConfigSettlesTheirMeaning) {
  const QuantizedSample sample = test::quantized_sample({LevelType::kInt4, 64}, 8, 96, DType::kFloat16);
  test::write_tensors(folder.path(), SlowWriter{sample}.tensors(Stored::kGptq));
  const auto error = [&](const std::string& section) {
    write_config(section);
    return test::error_of([&] { return Checkpoint(folder.path()).is_quantized(); });
  };
  EXPECT_THAT(error("null"), HasSubstr("does not say how"));
  EXPECT_THAT(error(R"({"quant_method": "fp8"})"), HasSubstr("names another format"));
  EXPECT_THAT(error(R"({"quant_method": "awq", "group_size": 64})"), HasSubstr("fits none"));
  EXPECT_THAT(error(R"({"quant_method": "gptq", "bits": 8, "group_size": 64})"), HasSubstr("m.qzeros"));
  EXPECT_THAT(error(R"({"quant_method": "gptq", "bits": 4, "group_size": 64, "dynamic": {"x": {"group_size": 48}}})"),
              HasSubstr("more than one"));
}

TEST_F(QuantizedReaderTest, AFormWithoutAReaderIsRefusedByName) {
  const auto library = [](const char* format, const char* weights) {
    return text(R"("compressed-tensors", "format": ")", format, R"(", "config_groups": {"g": {"weights": )", weights,
                "}}");
  };
  const std::map<std::string, std::string> sections = {
      {"bitsandbytes", R"("bitsandbytes", "load_in_4bit": true)"},
      {"quark", R"("quark")"},
      {"bits\" is 3", R"("gptq", "bits": 3)"},
      {"x.bits\" is 2", R"("gptq", "bits": 4, "dynamic": {"x": {"bits": 2}})"},
      {"\"marlin\"", R"("gptq", "bits": 4, "checkpoint_format": "marlin")"},
      {"is_marlin_format", R"("gptq", "bits": 4, "is_marlin_format": true)"},
      {"hadamard", R"("gptq", "bits": 4, "rotation": "hadamard")"},
      {"int16", R"("gptq", "bits": 4, "pack_dtype": "int16")"},
      {"gemv", R"("awq", "version": "gemv")"},
      {"llm-awq", R"("awq", "backend": "llm-awq")"},
      {"bits\" is 8", R"("awq", "bits": 8)"},
      {"e5m2", R"("fp8", "fmt": "e5m2")"},
      {"weight_scale_method", R"("fp8", "weight_scale_method": "row")"},
      {"weight_block_size", R"("fp8", "weight_block_size": [128, 0])"},
      {"NVFP4", R"("modelopt", "quant_algo": "NVFP4")"},
      {"transform_config", R"("compressed-tensors", "transform_config": {"config_groups": {"u": {}}})"},
      {"nvfp4-pack-quantized", library("nvfp4-pack-quantized", R"({"num_bits": 4, "type": "float"})")},
      {"marlin-24", library("marlin-24", R"({"num_bits": 4})")},
      {"save_compressed=True", library("dense", R"({"num_bits": 4})")},
      {"num_bits\" is 3", library("pack-quantized", R"({"num_bits": 3})")},
      {"tensor_group", library("pack-quantized", R"({"strategy": "tensor_group"})")},
      {"symmetric", library("float-quantized", R"({"type": "float", "symmetric": false})")},
  };
  for (const auto& [name, section] : sections) {
    EXPECT_THAT(config_error(R"({"quant_method": )" + section + "}"), HasSubstr(name));
  }
}

TEST_F(QuantizedReaderTest, TheScalesOfAQuantizedKvCacheAreLeftOut) {
  const test::RawTensor one = test::float32_tensor({1}, {1});
  test::write_tensors(folder.path(), {{"m.weight", one}, {"m.k_scale", one}, {"m.v_scale", one}});
  write_config(R"({"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8}})");
  const Checkpoint checkpoint(folder.path());
  EXPECT_EQ(checkpoint.tensors().size(), 1);
  EXPECT_FALSE(checkpoint.is_quantized());
}

}  // namespace
}  // namespace halfweight
