// How many weights are pruned, and the search for the cut: the rank below which exactly that many lie.
#pragma once

#include <algorithm>
#include <cstdint>
#include <variant>
#include <vector>

#include "backend/pruning.h"
#include "halfweight/prune.h"

namespace halfweight {

/// The share of zeros in each of the method's comparison groups, or an N:M pattern. If a row's length is no multiple of
/// M, its short last group also keeps up to N weights.
using Sparsity = std::variant<double, Pattern>;

/// Rounds down. The slack keeps a product such as 90 * 0.7, which floating point puts just under 63, from losing one.
inline std::int64_t share_of(std::int64_t count, double sparsity) {
  return static_cast<std::int64_t>(static_cast<double>(count) * sparsity * (1 + 1e-14));
}

/// The rank below which exactly `count` of the weights in the histogram lie. Only the bucket that holds this rank is
/// searched: `gather(bucket, size)` lists the ranks in it.
pruning::Rank find_cut(std::int64_t count, const pruning::Histogram& histogram, const auto& gather) {
  if (count == 0) return 0;
  const auto size_of = [&](int bucket) { return static_cast<std::int64_t>(histogram[bucket]); };
  int bucket = 0;
  while (size_of(bucket) < count) count -= size_of(bucket++);
  std::vector<pruning::Rank> ranks = gather(bucket, size_of(bucket));
  std::ranges::nth_element(ranks, ranks.begin() + count - 1);
  return ranks[count - 1] + 1;
}

/// Like `find_cut`, for the weights that a solver last scored, whose keys stay on its device. Each pass makes a finer
/// histogram of the bucket in which the pass before it found the rank.
inline pruning::Rank radix_select(std::int64_t count, pruning::Solver& solver) {
  if (count == 0) return 0;
  auto left = static_cast<unsigned long long>(count);
  for (pruning::RankRange range;; range.shift = std::max(range.shift - pruning::kBucketBits, 0)) {
    const pruning::Histogram histogram = solver.count_buckets(range);
    pruning::Rank bucket = 0;
    while (histogram.at(bucket) < left) left -= histogram[bucket++];
    // No two ranks are equal, so this holds at the latest when a bucket is one rank wide.
    if (histogram[bucket] == left) return range.first + ((bucket + 1) << range.shift);
    range.first += bucket << range.shift;
  }
}

}  // namespace halfweight
