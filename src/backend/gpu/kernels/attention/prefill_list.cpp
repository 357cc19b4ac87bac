// The longest tile of queries that is left goes to the block with the least work so far. If that would take the block
// past its fair share, it gets as many keys as fit, and the next block goes on from there (McNaughton's rule).
//
// Blocks that start together then have similar items, of neighboring queries. They read the same keys at about the same
// time, so that a context too long for L2 still comes from memory only once for all of them.
#include "backend/gpu/kernels/attention/prefill_list.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>

namespace halfweight::gpu {
namespace {

// Costs are in units of the time for 16 keys.
constexpr int kCostedKeys = 128;
constexpr int kTileCost = kCostedKeys / 16;
/// Fetching an item's queries, and writing its result.
constexpr int kItemCost = kTileCost / 2;
/// A block may pass its share by this, and by one part in `kSlackParts`, before a split is worth its merge.
constexpr int kSlack = 2 * kTileCost;
constexpr int kSlackParts = 32;

/// Writing a partial result in float32, and reading it back.
int partial_cost(int queries) { return ceil_div(queries * kTileCost, kTileQueries); }

struct Job {
  QueryTile queries;
  int tiles = 0;

  [[nodiscard]] std::int64_t cost() const { return (std::int64_t{tiles} * kTileCost) + kItemCost; }
};

std::vector<Job> longest_first(const PrefillProblem& problem) {
  std::vector<Job> jobs;
  for (const PrefillSegment& segment : problem.segments) {
    const int queries = segment.count * problem.group;
    for (int kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      for (int first = 0; first < queries; first += kTileQueries) {
        QueryTile tile{.row = segment.row + (first / problem.group),
                       .token = segment.token,
                       .kv_head = kv_head,
                       .skipped = first % problem.group,
                       .count = std::min(kTileQueries, queries - first),
                       .group = problem.group,
                       .inverse_group = ceil_div<unsigned>(1U << QueryTile::kInverseBits, problem.group)};
        tile.token.position += first / problem.group;
        jobs.push_back({tile, PrefillItem{tile}.keys(problem.window, kCostedKeys).count});
      }
    }
  }
  std::ranges::stable_sort(jobs, std::greater{}, &Job::tiles);
  return jobs;
}

class Dealer {
 public:
  Dealer(const PrefillProblem& problem, const std::vector<Job>& jobs) : problem_(problem) {
    for (int block = 0; block < problem.blocks; ++block) loads_.emplace(0, block);
    std::int64_t total = 0;
    int widest = 0;
    for (const Job& job : jobs) total += job.cost(), widest = std::max(widest, job.queries.count);
    // The share has room for what one split adds to the work, so the work runs out before the blocks do.
    share_ = ceil_div<std::int64_t>(total, problem.blocks) + kItemCost + (std::int64_t{2} * partial_cost(widest));
  }

  void deal(const Job& job) {
    if (problem_.may_split && job.tiles > 1 && job.cost() > room() + kSlack + (share_ / kSlackParts)) {
      return split(job);
    }
    give({.queries = job.queries}, job.cost());
  }

  PrefillList finish() && {
    list_.starts.assign(problem_.blocks + 1, 0);
    for (const auto& [block, item] : dealt_) ++list_.starts[block + 1];
    std::partial_sum(list_.starts.begin(), list_.starts.end(), list_.starts.begin());
    std::vector<int> next = list_.starts;
    list_.items.resize(dealt_.size());
    for (const auto& [block, item] : dealt_) list_.items[next[block]++] = item;
    return std::move(list_);
  }

 private:
  /// A block's work so far, and its index.
  using Load = std::pair<std::int64_t, int>;

  /// What the block with the least work lacks of its share.
  [[nodiscard]] std::int64_t room() const { return share_ - loads_.top().first; }

  void give(const PrefillItem& item, std::int64_t cost) {
    const auto [load, block] = loads_.top();
    loads_.pop();
    loads_.emplace(load + cost, block);
    dealt_.emplace_back(block, item);
  }

  void split(const Job& job) {
    const int overhead = kItemCost + partial_cost(job.queries.count);
    MergeItem merge{.queries = job.queries, .first_partial = partials_};
    for (int from = 0; from < job.tiles; ++merge.partials) {
      const std::int64_t fitting = std::max<std::int64_t>(1, ceil_div<std::int64_t>(room() - overhead, kTileCost));
      const int tiles = static_cast<int>(std::min<std::int64_t>(fitting, job.tiles - from));
      give({.queries = job.queries, .from = from, .to = from + tiles, .parts = job.tiles, .partial = partials_++},
           (std::int64_t{tiles} * kTileCost) + overhead);
      from += tiles;
    }
    list_.merges.push_back(merge);
  }

  const PrefillProblem& problem_;
  std::int64_t share_ = 0;
  int partials_ = 0;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads_;
  /// Each item with its block.
  std::vector<std::pair<int, PrefillItem>> dealt_;
  PrefillList list_;
};

}  // namespace

PrefillList list_prefill(const PrefillProblem& problem) {
  const std::vector<Job> jobs = longest_first(problem);
  Dealer dealer(problem, jobs);
  for (const Job& job : jobs) dealer.deal(job);
  return std::move(dealer).finish();
}

}  // namespace halfweight::gpu
