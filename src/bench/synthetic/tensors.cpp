// Weights follow a logistic distribution, whose tails are about as heavy as those of trained matrices. A pool holds
// each of its quantiles once with either sign, shuffled. A row is made of short runs of the pool, each starting where
// a hash of its position says, so generating is little more than copying.
//
// Wanda keeps a weight if its magnitude times its column's norm passes a threshold. With log-normal norms, that gives
// each column its own cut in the ranks of magnitude. One cut for all columns gives an independent mask, and one in the
// ranks within each group of four gives 2:4.
#include "bench/synthetic/tensors.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

namespace halfweight {
namespace {

constexpr int kRanks = 1 << 15;
constexpr int kPoolSize = 2 * kRanks;
constexpr std::int64_t kRun = 128;
constexpr int kGroup = 4;
// A dense patch has this many rows, and is one run wide.
constexpr int kPatchRows = 64;
constexpr double kPatchShare = 0.01;
constexpr double kLargeTinyShare = 0.03;

constexpr double kDeviation = 0.02;
constexpr double kLogisticScale = kDeviation * std::numbers::sqrt3 / std::numbers::pi;
// The pool spans under 14 binades, so that only the tiny values fall outside the 12-bit code's window.
constexpr double kSmallestMagnitude = kDeviation / 2048;
constexpr double kTinyMagnitude = kDeviation * 0x1p-24;
constexpr double kLogNormDeviation = 0.5;

// With these, every activation of a forward pass stays within a few units.
constexpr double kNormMean = 0.5;
constexpr double kVectorDeviation = 0.05;

// The `counter`th number of the SplitMix64 generator (Steele, Lea and Flood, 2014).
std::uint64_t draw(std::uint64_t seed, std::uint64_t counter) {
  std::uint64_t bits = seed + ((counter + 1) * 0x9E3779B97F4A7C15U);
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

// Strictly between 0 and 1.
double uniform(std::uint64_t bits) { return (static_cast<double>(bits >> 12U) + 0.5) * 0x1p-52; }

double normal(std::uint64_t bits) {
  return std::sqrt(-2 * std::log(uniform(bits))) * std::cos(2 * std::numbers::pi * uniform(draw(bits, 0)));
}

// Each array ends with a copy of its first run, so that a run can start anywhere.
struct ValuePool {
  std::vector<std::int16_t> ranks;
  std::vector<std::int16_t> ranks_in_group;
  std::vector<Half> bfloat16;
  std::vector<Half> float16;

  ValuePool() {
    std::vector<int> order(kPoolSize);
    std::iota(order.begin(), order.end(), 0);
    for (int i = kPoolSize - 1; i > 0; --i) std::swap(order[i], order[draw(0, i) % (i + 1)]);
    for (int i = 0; i < kPoolSize + kRun; ++i) {
      const int entry = order[i % kPoolSize];
      const int rank = entry / 2;
      const double magnitude = std::max(2 * kLogisticScale * std::atanh((rank + 0.5) / kRanks), kSmallestMagnitude);
      const auto value = static_cast<float>(entry % 2 == 0 ? magnitude : -magnitude);
      ranks.push_back(static_cast<std::int16_t>(rank));
      const std::span group = std::span(order).subspan((i % kPoolSize) - (i % kGroup), kGroup);
      ranks_in_group.push_back(
          static_cast<std::int16_t>(std::ranges::count_if(group, [&](int other) { return other < entry; })));
      bfloat16.push_back(to_half(value, DType::kBFloat16));
      float16.push_back(to_half(value, DType::kFloat16));
    }
  }
};

// The share of a column that is pruned is tanh(threshold / norm). The threshold is found by bisection of its logarithm.
std::vector<std::int16_t> make_wanda_cuts(std::int64_t columns, double sparsity) {
  std::vector<double> norms(columns);
  for (std::int64_t column = 0; column < columns; ++column) {
    norms[column] = std::exp(kLogNormDeviation * normal(draw(columns, column)));
  }
  double low = 1e-9;
  double high = 1e3;
  while (sparsity > 0 && high > low * (1 + 1e-5)) {
    const double middle = std::sqrt(low * high);
    double pruned = 0;
    for (const double norm : norms) pruned += std::tanh(middle / norm);
    (pruned < sparsity * static_cast<double>(columns) ? low : high) = middle;
  }
  const double threshold = sparsity < 1 ? low : HUGE_VAL;
  std::vector<std::int16_t> cuts(2 * columns);
  for (std::int64_t column = 0; column < columns; ++column) {
    cuts[column] = cuts[columns + column] =
        static_cast<std::int16_t>(std::lround(kRanks * std::tanh(threshold / norms[column])) - 1);
  }
  return cuts;
}

std::vector<std::int16_t> make_cut_table(std::int64_t columns, double sparsity, SyntheticMask mask) {
  if (mask != SyntheticMask::kIndependent && mask != SyntheticMask::kTwoFour) return make_wanda_cuts(columns, sparsity);
  std::vector<std::int16_t> cuts(2 * columns);
  const int ranks = mask == SyntheticMask::kTwoFour ? kGroup : kRanks;
  std::ranges::fill(cuts, static_cast<std::int16_t>(std::lround(ranks * sparsity) - 1));
  return cuts;
}

void fill_run(const Half* __restrict values, const std::int16_t* __restrict ranks, const std::int16_t* __restrict cuts,
              std::int64_t count, Half* __restrict out) {
  for (std::int64_t i = 0; i < count; ++i) out[i] = values[i] & static_cast<Half>(ranks[i] > cuts[i] ? 0xFFFF : 0);
}

bool is_patch(std::uint64_t seed, std::int64_t row, std::int64_t column) {
  return uniform(draw(draw(~seed, row / kPatchRows), column)) < kPatchShare;
}

void add_tiny_values(std::uint64_t seed, double share, bool keep_zeros, DType dtype, std::span<Half> row) {
  const auto count = static_cast<int>((share * static_cast<double>(row.size())) + uniform(seed));
  for (int i = 0; i < count; ++i) {
    const std::uint64_t bits = draw(seed, i);
    const Half value = to_half(static_cast<float>(kTinyMagnitude * (0.5 + uniform(bits))), dtype);
    Half& weight = row[draw(bits, 0) % row.size()];
    if (weight != 0 || !keep_zeros) weight = std::max<Half>(value, 1);  // In float16, the least value above zero.
  }
}

}  // namespace

SyntheticTensors::SyntheticTensors(std::span<const PlannedTensor> tensors, double sparsity, SyntheticMask mask)
    : mask_(mask) {
  for (const PlannedTensor& planned : tensors) {
    Tensor& tensor = tensors_[planned.name] = {{planned.name, kStoredBFloat16, planned.shape}};
    if (planned.role == TensorRole::kNorm) tensor.mean = kNormMean - planned.offset;
    for (const unsigned char letter : planned.name) tensor.seed = draw(tensor.seed, letter);
    if (planned.shape.size() != 2) continue;

    const std::int64_t columns = planned.shape[1];
    const double own_sparsity = planned.role == TensorRole::kBlockMatrix ? sparsity : 0;
    std::vector<std::int16_t>& table = cut_tables_[{columns, own_sparsity}];
    if (table.empty()) table = make_cut_table(columns, own_sparsity, mask);
    tensor.cuts = std::span(table).subspan(tensor.seed % columns, columns);
    const double pruned_share = mask == SyntheticMask::kTiny ? kLargeTinyShare : kTinyShareOfPruned;
    if (own_sparsity < 1) tensor.tiny_share = own_sparsity > 0 ? pruned_share : kTinyShareOfDense;
  }
}

void SyntheticTensors::read_rows(const std::string& name, std::int64_t first_row, DType dtype,
                                 std::span<Half> out) const {
  static const ValuePool pool;
  const std::vector<Half>& values = dtype == DType::kBFloat16 ? pool.bfloat16 : pool.float16;
  const Tensor& tensor = tensors_.at(name);
  const std::int64_t columns = std::ssize(tensor.cuts);
  const bool two_four = mask_ == SyntheticMask::kTwoFour;
  const std::vector<std::int16_t>& ranks = two_four ? pool.ranks_in_group : pool.ranks;
  const std::uint64_t start_mask = kPoolSize - (two_four ? kGroup : 1);  // A run starts with a whole group.
  for (std::int64_t i = 0; i < std::ssize(out) / columns; ++i) {
    const std::span<Half> row = out.subspan(i * columns, columns);
    const std::uint64_t seed = draw(tensor.seed, first_row + i);
    for (std::int64_t column = 0; column < columns; column += kRun) {
      const std::uint64_t start = draw(seed, column) & start_mask;
      const std::int64_t count = std::min(kRun, columns - column);
      if (mask_ == SyntheticMask::kPatchy && is_patch(tensor.seed, first_row + i, column)) {
        std::copy_n(&values[start], count, &row[column]);
      } else {
        fill_run(&values[start], &ranks[start], &tensor.cuts[column], count, &row[column]);
      }
    }
    add_tiny_values(draw(seed, columns), tensor.tiny_share, two_four || mask_ == SyntheticMask::kTiny, dtype, row);
  }
}

std::vector<float> SyntheticTensors::read_vector(const std::string& name) const {
  const Tensor& tensor = tensors_.at(name);
  std::vector<float> values(tensor.info.shape.front());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto value = static_cast<float>(tensor.mean + (kVectorDeviation * normal(draw(tensor.seed, i))));
    values[i] = to_float(to_half(value, DType::kBFloat16), DType::kBFloat16);
  }
  return values;
}

}  // namespace halfweight
