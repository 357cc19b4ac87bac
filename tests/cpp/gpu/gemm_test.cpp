// The GPU's packer, decoders and GEMMs, against the host's encoder and float64.
#include "backend/gpu/exec/gemm_runner.h"

#include "backend/gpu/kernels/elementwise/elementwise.h"
#include "backend/gpu/kernels/gemm/wide_gemm.h"
#include "base/parallel.h"
#include "format/quantized_samples.h"
#include "format/reference.h"
#include "format/samples.h"
#include "format/survey.h"
#include "gpu/fixture.h"

namespace halfweight::test {
namespace {

using gpu::Crossovers;
using gpu::DeviceBuffer;
using gpu::pitch_of;

float activated(Activation activation, float first, float second) {
  switch (activation) {
    case Activation::kSwiGlu:
      return first / (1 + std::exp(-first)) * second;
    case Activation::kGeGlu:
      return first / 2 * (1 + std::tanh(0.7978846F * (first + (0.044715F * first * first * first)))) * second;
    case Activation::kClampedSwiGlu:
      return std::min(first, 7.0F) / (1 + std::exp(-1.702F * std::min(first, 7.0F))) *
             (std::clamp(second, -7.0F, 7.0F) + 1);
    case Activation::kRelu:
      return std::max(first, 0.0F);
    case Activation::kNone:
      break;
  }
  return first;
}

gpu::StreamK flat_schedule(const gpu::DeviceInfo& device, const gpu::MatrixShape& shape, int tokens) {
  return gpu::schedule_flat(device, shape, tokens, gpu::choose_tile(device, shape, tokens, 8));
}

class GpuGemm : public GpuTest, public testing::WithParamInterface<Coding> {
 protected:
  bool may_round_sums_ = true;

  static DType dtype() { return GetParam().dtype; }

  static Sample suited(const Sample& sample) { return suited_to(GetParam().codec, sample); }

  static Density usual_density() {
    return uniform(is_bitmap(GetParam().codec) || has_slots(GetParam().codec) ? 0.5 : 1);
  }

  /// Makes a tall sample sooner than drawing all of its weights would.
  static Sample doubled(Sample sample, int times) {
    for (int copy = 0; copy < times; ++copy) {
      const std::vector<Half> rows = sample.weights;
      sample.weights.insert(sample.weights.end(), rows.rbegin(), rows.rend());
      sample.rows *= 2;
    }
    return sample;
  }

  [[nodiscard]] gpu::PackedMatrix pack(const Sample& sample, format::CodecChoice choice) const {
    const DeviceBuffer<Half> weights = gpu::upload(sample.weights, stream());
    return gpu::pack(weights.data(), sample.rows, sample.columns, dtype(), choice, stream());
  }

  [[nodiscard]] gpu::PackedMatrix pack(const Sample& sample) const {
    gpu::PackedMatrix matrix = pack(sample, GetParam().codec);
    EXPECT_TRUE(is_12_bit(GetParam().codec) || matrix.codec == GetParam().codec) << sample.name;
    return matrix;
  }

  /// [token][pitch]. The padding is NaN, which no GEMM may read.
  static std::vector<Half> random_input(int tokens, int columns) {
    std::mt19937 random(tokens);
    std::normal_distribution<float> normal;
    std::vector<Half> x(static_cast<std::size_t>(tokens) * pitch_of(columns));
    for (int i = 0; i < std::ssize(x); ++i)
      x[i] = to_half(i % pitch_of(columns) < columns ? normal(random) : NAN, dtype());
    return x;
  }

  /// Device memory for a matrix's GEMMs. Tests that share a GPU lose most of their time in allocations and waits.
  struct Bench {
    const gpu::PackedMatrix& matrix;
    gpu::GemmRunner runner;
    DeviceBuffer<Half> x;
    DeviceBuffer<float> out;
    std::vector<float> bias;
    DeviceBuffer<float> device_bias;
  };

  [[nodiscard]] Bench bench_for(const gpu::PackedMatrix& matrix, int tokens, const gpu::Tuning& tuning = {}) const {
    std::vector<float> bias(pitch_of(matrix.rows));
    for (int row = 0; row < std::ssize(bias); ++row) bias[row] = static_cast<float>((row % 13) - 6) / 8;
    const gpu::GemmUse use{matrix.shape(), tokens, false, matrix.column_order.size() > 0, may_round_sums_};
    return {matrix,
            gpu::GemmRunner(context(), std::array{use}, tuning),
            DeviceBuffer<Half>(static_cast<std::size_t>(tokens) * pitch_of(matrix.columns)),
            DeviceBuffer<float>((tokens + 1) * bias.size()),
            bias,
            gpu::upload(bias, stream())};
  }

  /// Every bit set is a NaN in each type.
  void spoil_output(const Bench& bench) const {
    gpu::check(cudaMemsetAsync(bench.out.data(), 0xFF, bench.out.bytes(), stream()), "testing");
  }

  /// Leaves x on the device.
  [[nodiscard]] std::vector<float> multiply(const Bench& bench, const std::vector<Half>& x) const {
    const int tokens = static_cast<int>(x.size()) / pitch_of(bench.matrix.columns);
    gpu::copy(bench.x.data(), x.data(), x.size(), stream());
    spoil_output(bench);
    gpu::launch_sum(bench.runner.multiply(bench.matrix, bench.x.data(), tokens, {}, stream()), tokens, bench.out.data(),
                    stream());
    return gpu::download(bench.out.data(), tokens * bench.bias.size(), stream());
  }

  /// For each output of the last `multiply`, the most that rounding its partial sums to bfloat16 can have changed it.
  [[nodiscard]] std::vector<float> rounding_of_sums(const Bench& bench, int tokens) const {
    const gpu::PartialSums sums{.data = bench.runner.partials(),
                                .schedule = bench.runner.planner().schedule(bench.matrix.shape(), tokens),
                                .pitch = pitch_of(bench.matrix.rows)};
    std::vector<float> bounds(static_cast<std::size_t>(tokens) * sums.pitch);
    if (sums.schedule.sum_type == DType::kAuto) return bounds;
    const std::size_t count = sums.schedule.splits == 0 ? bounds.size() : sums.schedule.floats();
    const std::vector<Half> stored = gpu::download(reinterpret_cast<const Half*>(sums.data), count, stream());
    parallel_for(tokens, [&](std::int64_t token) {
      for (int row = 0; row < sums.pitch; ++row) {
        const gpu::Terms terms = sums.terms(static_cast<int>(token), row);
        for (std::int64_t i = 0; i < terms.count; ++i) {
          const Half term = stored[terms.first - sums.data + (i * sums.schedule.term_stride())];
          bounds[(token * sums.pitch) + row] += std::abs(to_float(term, DType::kBFloat16)) * 0x1p-8F;
        }
      }
    });
    return bounds;
  }

  void check_gemms(const Sample& given, std::initializer_list<int> batches,
                   Crossovers crossovers = {.gemv_tokens = 0, .flat_tokens = 1000}) const {
    const Sample sample = suited(given);
    check_gemms(pack(sample), sample, sample.multiplied(GetParam()), batches, crossovers);
  }

  /// `sample` gives the name and the shape. `weights` are in the order of x's columns.
  void check_gemms(const gpu::PackedMatrix& matrix, const Sample& sample, std::vector<float> weights,
                   std::initializer_list<int> batches, Crossovers crossovers) const {
    const Bench bench = bench_for(matrix, std::max(batches), {.matrices = {{matrix.shape(), crossovers}}});
    for (const int tokens : batches) {
      // Expansion rounds a weight that has its row's scale. The batches rise, so all that follow are expanded too.
      const bool expands = bench.runner.planner().schedule(matrix.shape(), tokens).splits == 0;
      if (expands) {
        for (float& weight : weights) weight = format::float_format(dtype()).round(weight);
      }
      const std::vector<Half> x = random_input(tokens, sample.columns);
      const std::vector<float> inputs = widen(x);
      const std::vector<float> y = multiply(bench, x);
      std::vector<float> rounding = rounding_of_sums(bench, tokens);
      // Of a large GEMM, each row is checked for one token.
      const int stride = weights.size() > 1 << 20 ? tokens : 1;
      std::vector<int> wrong(tokens);
      parallel_for(tokens, [&](std::int64_t token) {
        for (std::int64_t row = token % stride; row < pitch_of(sample.rows); row += stride) {
          double sum = 0;
          double size = 0;
          for (int column = 0; row < sample.rows && column < sample.columns; ++column) {
            const double term =
                double{weights[(row * sample.columns) + column]} * inputs[(token * pitch_of(sample.columns)) + column];
            sum += term;
            size += std::abs(term);
          }
          // Tensor cores truncate, so each step of 16 can lose two fp32 roundings of the running sum.
          const std::int64_t output = (token * pitch_of(sample.rows)) + row;
          const double truncation = size * 0x1p-22 * (2 + (sample.columns / 16.0));
          if (!(std::abs(y[output] - sum) <= truncation + rounding[output])) ++wrong[token];
          // With an epilogue, an expanded matrix may take another kernel, which truncates at other places.
          if (expands) rounding[output] += static_cast<float>(2 * truncation);
        }
      });
      EXPECT_EQ(std::ranges::max(wrong), 0) << sample.name << ", " << tokens << " tokens";
      EXPECT_TRUE(y == multiply(bench, x)) << sample.name << ", " << tokens << " tokens, repeated";
      for (const Activation activation : {Activation::kNone, Activation::kRelu, Activation::kSwiGlu, Activation::kGeGlu,
                                          Activation::kClampedSwiGlu}) {
        EXPECT_EQ(wrong_after_epilogue(bench, y, rounding, activation), 0)
            << sample.name << ", " << tokens << " tokens, activation " << static_cast<int>(activation);
      }
    }
  }

 private:
  /// Counts the outputs that differ from the activation of `sums` and a bias, and any that is written past the end.
  [[nodiscard]] int wrong_after_epilogue(const Bench& bench, const std::vector<float>& sums,
                                         const std::vector<float>& rounding, Activation activation) const {
    const int pitch = pitch_of(bench.matrix.rows);
    const bool gated = inputs_of(activation) == 2;
    if (gated && pitch % (2 * gpu::kGatedRows) != 0) return 0;
    const int outputs = static_cast<int>(sums.size()) / (gated ? 2 : 1);
    auto* const out = reinterpret_cast<Half*>(bench.out.data());
    spoil_output(bench);
    bench.runner.multiply(bench.matrix, bench.x.data(), static_cast<int>(sums.size()) / pitch,
                          {.bias = bench.device_bias.data(), .activation = activation, .out = out}, stream());
    const std::vector<float> found = widen(gpu::download(out, outputs + pitch, stream()));

    const auto biased = [&](int i) { return sums[i] + bench.bias[i % pitch]; };
    auto wrong = std::count_if(found.begin() + outputs, found.end(), [](float value) { return !std::isnan(value); });
    for (int i = 0; i < outputs; ++i) {
      const int at = gated ? gpu::gate_row(i) : i;
      const float first = biased(at);
      const float second = gated ? biased(at + gpu::kGatedRows) : 0;
      const float expected = activated(activation, first, second);
      // A fused epilogue does not round the collecting block's own partial sum. No activation has a slope of over 1.2.
      const float unrounded = (1.2F * rounding[at] * (1 + std::abs(second))) +
                              (gated ? (std::abs(first) + rounding[at]) * rounding[at + gpu::kGatedRows] * 1.2F : 0);
      // The rounding of the output, and of partial sums that are added in another order.
      const float tolerance =
          unrounded + (std::abs(expected) * 0x1p-7F) + ((2 + std::abs(first) + std::abs(second)) * 0x1p-14F);
      const bool overflows = found[i] == to_float(to_half(expected, dtype()), dtype());
      if (!overflows && !(std::abs(found[i] - expected) <= tolerance)) ++wrong;
    }
    return static_cast<int>(wrong);
  }

  static std::vector<float> widen(const std::vector<Half>& values) {
    std::vector<float> result(values.size());
    std::ranges::transform(values, result.begin(), [](Half value) { return to_float(value, dtype()); });
    return result;
  }
};

TEST_P(GpuGemm, PacksLikeTheHostAndExpandsBitForBit) {
  std::vector<Sample> samples = ordinary_samples(dtype());
  std::ranges::copy(extreme_samples(GetParam()), std::back_inserter(samples));
  for (const Sample& given : samples) {
    const Sample sample = suited(given);
    const gpu::PackedMatrix matrix = pack(sample);
    const format::HostMatrix expected = format::pack(sample.weights, sample.columns, GetParam().codec, dtype());
    EXPECT_EQ(matrix.bytes(), expected.packing.bytes()) << sample.name;
    EXPECT_TRUE(gpu::download(matrix.tiles.data(), matrix.tiles.size(), stream()) == expected.tiles) << sample.name;

    const DeviceBuffer<Half> out(static_cast<std::size_t>(sample.rows) * pitch_of(sample.columns));
    gpu::launch_expand(matrix, 0, sample.rows, out.data(), stream());
    const std::vector<Half> padded = gpu::download(out.data(), out.size(), stream());
    std::vector<Half> weights;
    for (int i = 0; i < std::ssize(padded); ++i) {
      if (i % pitch_of(sample.columns) < sample.columns) weights.push_back(padded[i]);
    }
    EXPECT_TRUE(without_negative_zeros(weights) == sample.unpacked(GetParam())) << sample.name;
  }
}

TEST_P(GpuGemm, ChoosesTheCodecThatASurveyPredicts) {
  const format::Codec codec = GetParam().codec;
  const Format sparse = has_slots(codec) ? Format::kThreeLayer : Format::kBitmap;
  const Format dense = is_grouped(codec) && codec.mask == format::Mask::kTwoFour ? Format::kAuto : Format::kDense;
  const Storage family(has_slots(codec) || is_bitmap(codec) ? sparse : dense, traits_of(codec.values).option);
  for (const auto& [name, density] : every_mask()) {
    const Sample sample = random_sample(136, 302, dtype(), density);
    const gpu::PackedMatrix matrix = pack(sample, family);
    const format::Survey survey = format::survey(sample.weights, sample.rows, sample.columns, dtype(), family);
    EXPECT_EQ(name_of(matrix.codec), survey.codec) << name;
    EXPECT_EQ(matrix.bytes(), survey.bytes) << name;
    EXPECT_LE(matrix.largest_tile, format::kMaxTileBytes) << name;
  }
}

TEST_P(GpuGemm, MultipliesEveryMaskAndShape) {
  for (const Sample& sample : ordinary_samples(dtype()))
    check_gemms(sample, {1, 5, 13, 70}, {.gemv_tokens = 1, .flat_tokens = 69});
}

// The matrix is large enough that every block's ring wraps, and that splits cross bands.
TEST_P(GpuGemm, MultipliesEveryBatchSize) {
  const Density density = usual_density();
  // Its last columns are dense, so that the stages are as large as they get.
  const Sample wide = random_sample(67, 12000, dtype(),
                                    [&](auto row, auto column) { return column > 11000 ? 1 : density(row, column); });
  check_gemms(doubled(wide, 6), {1, 2, 9, 17, 33, 65, 97, 129, 193, 257}, {.gemv_tokens = 1, .flat_tokens = 257});
  check_gemms(random_sample(520, 700, dtype(), density),
              {2, 8, 16, 17, 32, 33, 64, 65, 97, 128, 129, 145, 161, 177, 193, 209, 225, 256, 257, 600});
  check_gemms(random_sample(520, 700, dtype(), density), {1, 2, 3, 4, 5, 300}, {.gemv_tokens = 4, .flat_tokens = 4});
}

// Only a matrix with about as many bands as the GPU has SMs sends sums through mailboxes. Its last band is ragged.
TEST_P(GpuGemm, FusesTheEpilogueOfATallGemmThroughMailboxes) {
  if (runs(gpu::KernelSet::kPortable)) GTEST_SKIP() << "the portable kernels have no mailboxes";
  const Sample tall = doubled(random_sample(1601, 1300, dtype(), usual_density()), 4);
  const gpu::MatrixShape shape{.rows = tall.rows, .columns = tall.columns, .codec = GetParam().codec};
  const std::initializer_list<int> batches{9, 17, 33, 65, 97, 129, 193};
  std::size_t sending = 0;
  for (const int tokens : batches) {
    const gpu::StreamK schedule = flat_schedule(context().device(), shape, tokens);
    sending += gpu::fuses_epilogue(schedule) && schedule.first_item(1) % schedule.items_per_band != 0 ? 1 : 0;
  }
  EXPECT_GE(sending, runs(gpu::KernelSet::kHopper) ? batches.size() : 1);
  check_gemms(tall, batches);
  may_round_sums_ = false;
  if (dtype() == DType::kBFloat16) check_gemms(tall, {193});
}

// The 17 chunks run in several batches, the last of which is not full, and the last chunk is ragged.
TEST_P(GpuGemm, MultipliesALongGemmInBatchesOfChunks) {
  if (!runs(gpu::KernelSet::kHopper)) GTEST_SKIP() << "only Hopper's kernels take long GEMMs";
  constexpr int kTokens = 4200;
  const Sample sample = doubled(random_sample(64, 2100, dtype(), usual_density()), 6);
  const gpu::MatrixShape shape{.rows = sample.rows, .columns = sample.columns, .codec = GetParam().codec};
  const gpu::StreamK schedule = flat_schedule(context().device(), shape, kTokens);
  EXPECT_NE(schedule.chunks % gpu::chunks_at_once(context().device(), schedule), 0);
  check_gemms(sample, {kTokens}, {.gemv_tokens = 0, .flat_tokens = kTokens});
}

// Tiles of very different sizes go around the ring's pool many times.
TEST_P(GpuGemm, MultipliesTilesOfEverySize) {
  if (!is_bitmap(GetParam().codec)) GTEST_SKIP() << "only a bitmap's tiles vary so";
  const Sample patchy = random_sample(256, 4096, dtype(), [](auto row, auto column) {
    return std::array{0.0, 1.0, 0.5, 1.0, 1.0, 0.1, 0.5}[((row / 64 * 3) + (column / 128 * (column / 512))) % 7];
  });
  check_gemms(doubled(patchy, 6), {8, 32, 128, 256});
}

TEST_P(GpuGemm, TakesMoreChunksThanSms) {
  constexpr int kTokens = (133 * 256) + 1;
  // With two columns of tiles, a band can have several splits.
  for (const int columns : {120, 130}) {
    check_gemms(random_sample(80, columns, dtype(), usual_density()), {kTokens},
                {.gemv_tokens = 0, .flat_tokens = kTokens});
  }
}

// A one-hot input picks single weights, so that a subnormal beside the largest value must come out exactly too.
TEST_P(GpuGemm, MultipliesExtremeValuesExactly) {
  for (const Sample& given : extreme_samples(GetParam())) {
    const Sample sample = suited(given);
    const gpu::PackedMatrix matrix = pack(sample);
    const gpu::Tuning flat{.matrices = {{matrix.shape(), {.flat_tokens = sample.columns}}}};
    const Bench bench = bench_for(matrix, sample.columns, is_grouped(matrix.codec) ? flat : gpu::Tuning{});
    std::vector<Half> x(static_cast<std::size_t>(sample.columns) * pitch_of(sample.columns));
    for (int i = 0; i < sample.columns; ++i) x[(i * pitch_of(sample.columns)) + i] = to_half(1, dtype());
    const std::vector<float> y = multiply(bench, x);
    const std::vector<float> weights = sample.multiplied(GetParam());
    const bool rounds = bench.runner.planner().schedule(matrix.shape(), sample.columns).sum_type != DType::kAuto;
    for (int i = 0; i < std::ssize(weights); ++i) {
      const float expected = rounds ? to_float(to_half(weights[i], dtype()), dtype()) : weights[i];
      const float found = y[(i % sample.columns * pitch_of(sample.rows)) + (i / sample.columns)];
      // Half an FP4 level times a subnormal scale is finer than the type, but the GEMM keeps it.
      ASSERT_EQ(matrix.codec == named("fp4") ? format::float_format(dtype()).round(found) : found, expected)
          << sample.name << ", weight " << i;
    }
  }
}

TEST(TileChoice, NamesAKernelThatIsBuiltAndCoversTheGemmOnAnyGpu) {
  using enum gpu::KernelSet;
  for (const gpu::DeviceInfo& device :
       {gpu::DeviceInfo{"H100", kHopper, 132}, {"MIG slice", kHopper, 16}, {"A100", kAmpere, 108}}) {
    for (const auto& [name, codec] : format::kCodecs) {
      for (int tokens = 1; tokens < 9000; tokens += 1 + (tokens / 16)) {
        const gpu::StreamK schedule = flat_schedule(device, {6144, 4096, codec}, tokens);
        const auto runs_it = [&](gpu::FlatTile tile) {
          return tile.makes(schedule) && tile.suits(codec, device.kernel_set);
        };
        const bool runs_wide = schedule.is_wide && device.kernel_set == kHopper &&
                               schedule.chunk_tokens % gpu::kWideStep == 0 &&
                               schedule.chunk_tokens <= gpu::kWideTile.tokens;
        ASSERT_TRUE(runs_wide || std::ranges::any_of(gpu::kFlatTiles, runs_it))
            << device.name << ", " << name << ", " << tokens;
        ASSERT_GE(schedule.chunks * schedule.chunk_tokens, tokens);
        ASSERT_TRUE(schedule.splits >= 1 && schedule.splits <= schedule.items);
        ASSERT_TRUE(tokens > 16 || schedule.splits == device.multiprocessors) << "a decoding step leaves SMs idle";
      }
    }
  }
}

class GpuQuantizedGemm : public GpuGemm {
 protected:
  static format::LevelType type() { return level_type_of(GetParam().codec.values); }

  void check(QuantizedSample sample, std::initializer_list<int> batches, int flat_tokens) const {
    // With more bits, the host's emulation of the decoder's FMA could round twice where the GPU rounds once.
    for (float& scale : sample.stored.scales)
      scale = std::bit_cast<float>(std::bit_cast<std::uint32_t>(scale) & ~0xFFU);
    const auto& [name, rows, columns, quantization, stored] = sample;
    const gpu::PackedMatrix matrix = gpu::pack(quantization, stored, columns, dtype(), Format::kAuto, stream());
    const format::HostMatrix expected = format::pack(quantization, stored, columns, dtype());
    ASSERT_TRUE(gpu::download(matrix.tiles.data(), matrix.tiles.size(), stream()) == expected.tiles) << name;
    EXPECT_EQ(matrix.bytes(), survey(quantization, stored, columns, dtype(), Format::kAuto).bytes) << name;

    const std::vector<float> decoded = decode(expected);
    std::vector<float> weights = decoded;
    for (std::size_t i = 0; i < weights.size() && !quantization.column_order.empty(); ++i) {
      weights[i - (i % columns) + quantization.column_order[i % columns]] = decoded[i];
    }
    check_gemms(matrix, {.name = name, .rows = rows, .columns = columns}, weights, batches,
                {.flat_tokens = flat_tokens});
  }
};

TEST_P(GpuQuantizedGemm, MultipliesEveryKindOfCheckpoint) {
  for (const QuantizedKind& kind : every_kind(type())) {
    const Density density = GetParam().codec.mask == format::Mask::kTwoFour ? Density(two_of_four) : uniform(1);
    check(quantized_sample(kind, 72, 420, dtype(), density), {1, 13, 30, 60, 140, 150}, 140);
  }
}

// With row scales alone, int8 takes a bitmap for most of these.
TEST_P(GpuQuantizedGemm, MultipliesEveryMask) {
  for (const auto& [name, density] : every_mask()) {
    SCOPED_TRACE(name);
    check(quantized_sample({.type = type(), .has_wide_scales = true}, 70, 300, dtype(), density), {3}, 3);
  }
}

TEST_P(GpuQuantizedGemm, FollowsAColumnOrder) {
  for (const auto& [rows, columns] : {std::pair{70, 301}, {8, 17000}}) {
    QuantizedSample sample = quantized_sample({.type = type(), .group_size = 64}, rows, columns, dtype());
    sample.shuffle_columns();
    check(sample, {1, 9, 20}, 9);
  }
}

std::vector<Coding> grouped_codings() {
  std::vector<Coding> codings = every_coding();
  std::erase_if(codings, [](const Coding& coding) { return !is_grouped(coding.codec); });
  return codings;
}

INSTANTIATE_TEST_SUITE_P(Codecs, GpuQuantizedGemm, testing::ValuesIn(grouped_codings()),
                         [](auto info) { return label(info.param); });
INSTANTIATE_TEST_SUITE_P(Codecs, GpuGemm, testing::ValuesIn(every_coding()),
                         [](auto info) { return label(info.param); });

}  // namespace
}  // namespace halfweight::test
