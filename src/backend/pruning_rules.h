// The parts of the pruning rules that touch single weights, shared by host and device code.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "base/portable.h"

namespace halfweight::pruning {

/// An integer that sorts as a weight's score does. Only a weight that is already zero has the key 0.
using Key = std::uint32_t;
/// A key above a position. No two weights have the same rank, and of two equal scores the earlier is pruned first.
using Rank = std::uint64_t;

inline constexpr int kKeyBits = 31;
inline constexpr int kBucketBits = 11;
inline constexpr int kBuckets = 1 << kBucketBits;
inline constexpr int kLargestPattern = 64;
/// The most columns in a band, which is what SparseGPT's paper calls a block. Its mask is chosen at once.
inline constexpr int kBandColumns = 128;

/// How many keys each bucket has.
using Histogram = std::array<unsigned long long, kBuckets>;

/// `score` is not negative. A NaN counts as infinity.
HALFWEIGHT_SHARED inline Key key_of(float weight, float score) {
  constexpr Key kInfinity = 0x7F800000;
  const auto bits = std::bit_cast<Key>(score);
  return weight == 0 ? 0 : 1 + (bits < kInfinity ? bits : kInfinity);
}

HALFWEIGHT_SHARED inline Rank rank_of(Key key, std::int64_t position) {
  return (Rank{key} << (64 - kKeyBits)) + position;
}

/// The key's bucket in a `Histogram`. Eight buckets span a doubling of the score.
HALFWEIGHT_SHARED inline int bucket_of(Key key) { return static_cast<int>(key >> (kKeyBits - kBucketBits)); }

inline void count_buckets(std::span<const Key> keys, Histogram& histogram) {
  for (const Key key : keys) ++histogram[bucket_of(key)];
}

/// Appends the ranks of the keys in `bucket`. The first key is at `position`.
inline void gather_bucket(std::span<const Key> keys, std::int64_t position, int bucket, std::vector<Rank>& ranks) {
  for (const Key key : keys) {
    if (bucket_of(key) == bucket) ranks.push_back(rank_of(key, position));
    ++position;
  }
}

/// `kBuckets` consecutive buckets of 2^`shift` ranks each, for one pass of a radix select. The default has all ranks.
struct RankRange {
  Rank first = 0;
  int shift = 64 - kBucketBits;

  /// The result is `kBuckets` or more for a rank outside the range.
  [[nodiscard]] HALFWEIGHT_SHARED Rank bucket_of(Rank rank) const { return (rank - first) >> shift; }
};

/// Whether at least `kept` keys of an N:M group rank above the one at `index`, which is then pruned.
HALFWEIGHT_SHARED inline bool outranked(const Key* group, int size, int index, int kept) {
  int better = 0;
  for (int i = 0; i < size; ++i) better += static_cast<int>(group[i] + static_cast<Key>(i > index) > group[index]);
  return better >= kept;
}

/// Prunes the weights that rank below `cut`. If `group` is not 0, the best `kept` of every `group` weights stay.
struct Choice {
  Rank cut = std::numeric_limits<Rank>::max();
  int kept = 0;
  int group = 0;
};

/// The columns of a matrix that SparseGPT or GPTQ is working on. Arrays are row-major, in the device's memory.
struct Band {
  /// [rows][columns]: the results in the columns before the band, and the source's weights in the others.
  float* weights = nullptr;
  /// [rows][columns]: what is to be added to the source's weights, to compensate for the errors of earlier bands.
  float* updates = nullptr;
  /// [rows][kBandColumns]: receives what each weight lost to pruning or rounding, over its pivot.
  float* errors = nullptr;
  /// [columns][columns]: the upper Cholesky factor of the inverse Hessian.
  const float* factor = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  int first = 0;
  int width = 0;

  [[nodiscard]] HALFWEIGHT_SHARED int end() const { return first + width; }
  /// The index of the band's column i, in a row of any of the arrays but `errors`.
  [[nodiscard]] HALFWEIGHT_SHARED std::int64_t at(std::int64_t row, int i) const { return (row * columns) + first + i; }
  [[nodiscard]] HALFWEIGHT_SHARED float pivot(int i) const { return factor[at(first + i, i)]; }
  [[nodiscard]] HALFWEIGHT_SHARED float value(std::int64_t row, int i) const {
    return weights[at(row, i)] + updates[at(row, i)];
  }
  /// The key of the square root of the paper's score, which sorts the same way and overflows less easily.
  [[nodiscard]] HALFWEIGHT_SHARED Key key(std::int64_t row, int i, float now) const {
    return key_of(weights[at(row, i)], std::abs(now / pivot(i)));
  }
  [[nodiscard]] HALFWEIGHT_SHARED Key key(std::int64_t row, int i) const { return key(row, i, value(row, i)); }
  [[nodiscard]] HALFWEIGHT_SHARED std::int64_t position(std::int64_t row, int i) const { return (row * width) + i; }

  /// Records that the weight in column i ends `lost` below its value. The row's later `values` in the band compensate
  /// for that, by the Optimal Brain Surgeon update.
  HALFWEIGHT_SHARED void compensate(std::int64_t row, int i, float lost, float* values) const {
    const float error = lost / pivot(i);
    errors[(row * kBandColumns) + i] = error;
    if (error == 0) return;
    const float* shares = factor + at(first + i, 0);
    for (int k = i + 1; k < width; ++k) values[k] -= error * shares[k];
  }
};

/// The final value of a kept weight, which is finite and not zero. If its update overflowed, it keeps the source's.
HALFWEIGHT_SHARED inline float kept_weight(float source, float value) {
  if (!std::isfinite(value)) return source;
  return value != 0 ? value : std::numeric_limits<float>::min();
}

/// Settles a row's weights in the band from left to right. Later weights compensate for each dropped one.
/// A zero of the source stays zero. A choice with a group must have no cut.
HALFWEIGHT_SHARED inline void sweep_row(const Band& band, std::int64_t row, const Choice& choice) {
  float values[kBandColumns];
  for (int i = 0; i < band.width; ++i) values[i] = band.value(row, i);

  Key group[kLargestPattern];
  int size = 0;
  for (int i = 0; i < band.width; ++i) {
    float& weight = band.weights[band.at(row, i)];
    bool dropped = weight == 0;
    if (choice.group == 0) {
      dropped |= rank_of(band.key(row, i), band.position(row, i)) < choice.cut;
    } else {
      if (i % choice.group == 0) {
        size = band.width - i < choice.group ? band.width - i : choice.group;
        for (int k = 0; k < size; ++k) group[k] = band.key(row, i + k, values[i + k]);
      }
      dropped |= outranked(group, size, i % choice.group, choice.kept);
    }
    weight = dropped ? 0 : kept_weight(weight, values[i]);
    band.compensate(row, i, dropped ? values[i] : 0, values);
  }
}

}  // namespace halfweight::pruning
