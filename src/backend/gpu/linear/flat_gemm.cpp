#include "backend/gpu/linear/flat_gemm.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "backend/gpu/linear/flat_arguments.h"
#include "backend/gpu/runtime/device.h"

namespace halfweight::gpu {
namespace {

constexpr int kShortRun = 8;
constexpr int kShortestRun = 4;

/// Where the chunks do not divide the SMs well, the blocks take a few turns on them.
int count_runs(int chunks) {
  constexpr int kMaxTurns = 4;
  const int blocks = device_info().multiprocessors * (current_target() == Target::kPortable ? kPortableBlocks : 1);
  int turns = 1;
  while (turns < kMaxTurns && turns * blocks % chunks > turns * blocks / 20) ++turns;
  return std::max(1, turns * blocks / chunks);
}

/// Keeps as many SMs busy as it can.
StreamK split_evenly(const PackedMatrix& matrix, int tokens, FlatTile tile) {
  StreamK split{.band_rows = tile.groups * format::kTileRows, .chunk_tokens = tile.tokens};
  split.chunks = ceil_div(tokens, split.chunk_tokens);
  if (split.chunks > 1 && tile.pairs(matrix.codec)) split.chunks = round_up(split.chunks, 2);
  split.items_per_band = matrix.view().tiles_per_row;
  split.items = ceil_div(matrix.rows, split.band_rows) * split.items_per_band;
  split.runs = std::min(count_runs(split.chunks), split.items);
  // Runs that end with their bands write fewer partial sums, which can be worth a few idle SMs.
  const int run = ceil_div(split.items, split.runs);
  const bool aligned = split.items_per_band % run == 0 || run % split.items_per_band == 0;
  if (tile.tokens >= 32 && aligned && split.items % run == 0) split.runs = split.items / run;
  return split;
}

/// A long product's time, in items, as fitted to an H100. Only runs that are at the same column of their bands share
/// their reads of the input, which matters as that outgrows L2.
double estimate(const StreamK& split, double input_bytes) {
  constexpr double kStartItems = 8;
  constexpr double kSumItems = 3;
  constexpr double kCachedBytes = 16 << 20;
  constexpr double kUncachedBytes = 80 << 20;
  const double turns = ceil_div(split.runs * split.chunks, device_info().multiprocessors);
  const double in_step = std::gcd(split.runs, split.bands());
  const double sums = (split.runs + split.bands() - in_step) / split.runs;
  const double missed = std::clamp((input_bytes - kCachedBytes) / (kUncachedBytes - kCachedBytes), 0.0, 1.0);
  return turns * (ceil_div(split.items, split.runs) + kStartItems + (kSumItems * sums)) *
         (1 + (missed * std::min(1.0, turns / in_step)));
}

}  // namespace

bool has_gemv(format::Codec codec) {
  return current_target() == Target::kHopper && kFlatTiles.front().suits(codec, Target::kHopper);
}

FlatTile choose_tile(const PackedMatrix& matrix, int tokens, int least_tokens) {
  const Target target = current_target();
  if (target == Target::kPortable) return kPortableTile;
  const auto suits = [&](FlatTile tile) { return tile.suits(matrix.codec, target); };
  const auto find = [&](int chunks) {
    const int chunk = std::max(least_tokens, ceil_div(tokens, chunks));
    return *std::ranges::find_if(kFlatTiles, [&](FlatTile tile) { return tile.tokens >= chunk && suits(tile); });
  };
  const int widest = std::ranges::find_if(std::views::reverse(kFlatTiles), suits)->tokens;
  int chunks = ceil_div(tokens, widest);
  // A small matrix's time goes to its partial sums. More chunks mean fewer runs, and so fewer of those.
  for (; find(chunks).tokens > 64 && count_runs(2 * chunks) < count_runs(chunks); chunks *= 2) {
    const StreamK split = split_evenly(matrix, tokens, {.tokens = find(chunks).tokens, .groups = 2});
    if (split.items / split.runs >= std::min(kShortestRun, split.items_per_band)) break;
  }
  if (const FlatTile halved = find(2 * chunks); halved.pairs(matrix.codec)) return halved;
  FlatTile tile = find(chunks);
  if (tile.tokens < 32 || tile.groups == 2) return tile;
  // A lower band halves the partial sums, which weigh more the fewer items a block has. But it leaves half the warps
  // to decode.
  const StreamK split = split_evenly(matrix, tokens, tile);
  const bool decodes = is_bitmap(matrix.codec) || matrix.codec.mask == format::Mask::kThreeLayer;
  if (!decodes || split.items / split.runs < kShortRun) tile.groups = 2;
  return tile;
}

StreamK split_flat(const PackedMatrix& matrix, int tokens, FlatTile tile) {
  StreamK best = split_evenly(matrix, tokens, tile);
  if (current_target() != Target::kHopper || tokens <= kFlatTiles.back().tokens) return best;
  const double input_bytes = static_cast<double>(tokens) * matrix.columns * sizeof(Half);
  StreamK other = best;
  for (const int turns : {1, 2, 3}) {
    for (const int multiple : {1, 4, 8, best.bands()}) {
      other.runs = std::min(turns * device_info().multiprocessors / other.chunks / multiple * multiple, other.items);
      if (other.runs > 0 && estimate(other, input_bytes) < estimate(best, input_bytes)) best = other;
    }
  }
  return best;
}

bool finishes_itself(const StreamK& split) {
  // One SM collects a band's sums, so they should be few. With few tokens, the second kernel hides behind the next
  // product's start.
  return split.runs > 0 && 4 * split.items >= 3 * split.runs * split.items_per_band && split.chunk_tokens >= 16;
}

flat::Work flat::work_for(const PackedMatrix& matrix, const FlatProblem& problem) {
  return {.matrix = matrix.view(),
          .split = problem.split,
          .finish = problem.finish,
          .partials = problem.partials,
          .mailboxes = problem.mailboxes,
          .pitch = pitch_of(matrix.rows),
          .tokens = problem.tokens};
}

}  // namespace halfweight::gpu
