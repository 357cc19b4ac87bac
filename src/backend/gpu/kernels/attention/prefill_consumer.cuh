// The warps that do the arithmetic of prefill attention.
//
// A consumer is a warpgroup with 64 queries. It starts the scores of one tile together with the values of the tile
// before, and computes its softmax while those run. It does so across the end of an item too, so the tensor cores never
// drain. The two consumers take turns to start their GEMMs, so that one's softmax also hides behind the other's GEMMs.
// Each fetches its own queries, as soon as it has the last scores of the item before.
#pragma once

#include "backend/gpu/kernels/attention/prefill_output.cuh"

namespace halfweight::gpu {

// The first of two numbered barriers each, one for each consumer.
inline constexpr int kQueryBarrier = 1;
inline constexpr int kTurnBarrier = 3;

/// The running softmax of a lane's two queries.
struct RunningSoftmax {
  float shift[2] = {kNoScore, kNoScore};
  /// The total weight of the keys that this lane has seen.
  float weight[2] = {};
};

/// A warp's 16 queries. A lane holds queries lane / 4 and lane / 4 + 8, and columns 2 * (lane % 4) and the next of each
/// eight of their scores and outputs.
template <DType T, int D>
class Consumer {
 public:
  __device__ __forceinline__ explicit Consumer(const PrefillArguments& args) : args_(args) {}

  __device__ __forceinline__ void run() {
    fetch_queries(item_);
    clear_sums();
    begin_item();
    if (group() == 1) pass_turn();
    start_scores();
    await_wgmmas<0>();
    finish_scores();
    weigh(true);
    pack_weights();

#pragma unroll 1
    while (tiles_left_ > 0 || item_ + 1 < end_item_) {
      const bool ends_item = tiles_left_ == 0;
      const RunningSoftmax ended = softmax_;
      if (ends_item) ++item_, begin_item();
      turn_ += 2;
      await_turn();
      start_scores();
      start_values(turn_ - 1);
      pass_turn();
      await_wgmmas<1>();
      finish_scores();
      const bool raised = weigh(ends_item);
      finish_values(turn_ - 1);
      pack_weights();
      if (ends_item) {
        write(item_ - 1, ended);
        sync_warp();  // These two keep ptxas from spilling, and let it hold the loop's addresses in uniform registers.
        pin(out_);
        clear_sums();
      } else if (raised) {
#pragma unroll
        for (int i = 0; i < D / 2; ++i) out_[i] *= shrink_[i / 2 % 2];
      }
    }
    start_values(turn_ + 1);
    finish_values(turn_ + 1);
    write(item_, softmax_);
  }

 private:
  using Layout = Tile<D>;
  static constexpr int kScores = Layout::kKeys / 2;
  /// With small heads the softmax is the limit, and there are registers to keep the scores beside their exponentials.
  static constexpr bool kKeepsScores = Layout::kHopper && D == 64;

  [[nodiscard]] __device__ int group() const { return warp_ / 4; }
  [[nodiscard]] __device__ int first_query() const { return 16 * warp_; }

  __device__ void await_turn() const {
    if (Layout::kHopper) sync_named(kTurnBarrier + group(), kConsumerWarps * kWarpSize);
  }
  __device__ void pass_turn() const {
    if (Layout::kHopper) {
      asm volatile("bar.arrive %0,%1;" ::"r"(kTurnBarrier + 1 - group()), "n"(kConsumerWarps * kWarpSize) : "memory");
    }
  }

  /// A tile's last query stands in for those that it lacks. Channels past the pitch arrive as zeros.
  __device__ __forceinline__ void fetch_queries(int item) const {
    constexpr int kRowPieces = D / 8;
    const QueryTile& tile = args_.list.items[item].queries;
    const int lane = fresh_lane_index();
    const int query = min(first_query() + (lane % 16), tile.count - 1);
    const int index = ((tile.row + tile.token_of(query)) * args_.shape.heads) + tile.head_of(query);
    const int piece = lane % kRowPieces;
    const bool wanted = 8 * piece < args_.shape.head_dim;
    const Half* const from = args_.queries + (wanted ? 8 * piece : 0);
    const int pitch = pitch_of(args_.shape.head_dim);
    const u32 to = ring_.queries + (piece / 8 * Layout::kQueryBoxBytes) + (first_query() * kSwizzleBytes);
#pragma unroll
    for (int first = 0; first < 16; first += kWarpSize / kRowPieces) {
      const int row = first + (lane / kRowPieces);
      copy_16(to + swizzled(row, piece % 8), row_at(from, from_lane(index, row), pitch), wanted ? 16 : 0);
    }
    commit_copies();
  }

  __device__ __forceinline__ void begin_item() {
    const PrefillItem& item = args_.list.items[item_];
    const KeyTiles tiles = item.keys(args_.window, Layout::kKeys);
    tiles_left_ = uniform(tiles.count);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = min(first_query() + (fresh_lane_index() / 4) + (8 * half), item.queries.count - 1);
      age_[half] = item.queries.position_of(query) - tiles.first_key;
    }
    softmax_ = {};
    await_copies<0>();
    fence_bulk_copies();
    sync_named(kQueryBarrier + group(), kWarpgroupSize);
  }

  __device__ __forceinline__ void start_scores() {
    await_phase_watched(ring_.full(turn_), ring_.parity(turn_));
    begin_wgmmas();
    multiply_keys<T, D>(scores_, ring_.queries + (group() * 64 * kSwizzleBytes), ring_.tile(turn_));
    commit_wgmmas();
  }

  /// `pin`, with a loop over indices: nvcc 13.0 fails to unroll that function's loop here, and spills all registers.
  static __device__ __forceinline__ void pin_scores(float (&values)[kScores]) {
#pragma unroll
    for (int i = 0; Layout::kHopper && i < kScores; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }

  __device__ __forceinline__ void finish_scores() {
    pin_scores(scores_);
    release(turn_);
    if (--tiles_left_ > 0 || item_ + 1 == end_item_) return;
    sync_named(kQueryBarrier + group(), kWarpgroupSize);
    fetch_queries(item_ + 1);
  }

  __device__ __forceinline__ void start_values(u32 turn) {
    begin_wgmmas();
    multiply_values<T, D>(out_, weights_, ring_.tile(turn));
    commit_wgmmas();
  }

  __device__ __forceinline__ void finish_values(u32 turn) {
    await_wgmmas<0>();
    pin(out_);
    release(turn);
  }

  __device__ void release(u32 turn) const {
    if (!Layout::kHopper) sync_warp();
    if (lane_index() == 0) arrive(ring_.empty(turn));
  }

  /// Turns the scores into weights. Returns whether a shift rose, so that earlier sums must be multiplied by `shrink_`.
  __device__ __forceinline__ bool weigh(bool is_first_tile) {
    float scale = scale_;
    if (args_.score_cap != 0) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores_[i] = capped_score(scores_[i], scale, args_.score_cap);
      scale = 1;
    }
    mask();
    bool raised = false;
    if (!kKeepsScores || is_first_tile || !try_old_shifts(scale)) {
      raised = raise_shifts(scale);
      const float2 totals = exponentiate(scale, {softmax_.weight[0], softmax_.weight[1]});
      softmax_.weight[0] = totals.x, softmax_.weight[1] = totals.y;
    }
    pin_scores(exponentials());
    // These values are needed only in the next round. But without a branch here, ptxas would move the wait for the
    // earlier values' GEMM up before the exponentials, which are to run beside it.
    await_phase_watched(ring_.full(turn_ + 1), ring_.parity(turn_ + 1));
    return raised;
  }

  __device__ __forceinline__ auto& exponentials() {
    if constexpr (kKeepsScores) {
      return exponentials_;
    } else {
      return scores_;
    }
  }

  /// Adds the exponentials of each of the lane's two queries to its total.
  __device__ __forceinline__ float2 exponentiate(float scale, float2 before) {
    float totals[4] = {before.x, 0, before.y, 0};
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      exponentials()[i] = fast_exp2((scores_[i] * scale) - softmax_.shift[i / 2 % 2]);
      totals[i % 4] += exponentials()[i];
    }
    return {totals[0] + totals[1], totals[2] + totals[3]};
  }

  /// Weighs the scores without looking for the largest. It fails if the weights show that a shift may have to rise.
  __device__ __forceinline__ bool try_old_shifts(float scale) {
    constexpr auto kLargestWeight = static_cast<float>(u64{1} << static_cast<unsigned>(headroom_of(T)));
    const float2 totals = exponentiate(scale, {});
    if (__any_sync(kAllLanes, totals.x > kLargestWeight || totals.y > kLargestWeight) != 0) return false;
    softmax_.weight[0] += totals.x, softmax_.weight[1] += totals.y;
    return true;
  }

  __device__ __forceinline__ void mask() {
    const int window = args_.window > 0 ? args_.window : INT_MAX;
    if (__any_sync(kAllLanes, age_[0] < Layout::kKeys - 1 || age_[1] >= window) != 0) {
      const int column = fresh_lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        const int distance = age_[i / 2 % 2] - column - ((i / 4 * 8) + (i % 2));
        if (static_cast<u32>(distance) >= static_cast<u32>(window)) scores_[i] = -INFINITY;
      }
    }
    age_[0] -= Layout::kKeys, age_[1] -= Layout::kKeys;
  }

  /// After an item's first tile a shift rarely has to rise, so the warp votes before it pays for that.
  __device__ __forceinline__ bool raise_shifts(float scale) {
    float largest[4] = {scores_[0], scores_[1], scores_[2], scores_[3]};
#pragma unroll
    for (int i = 4; i < kScores; ++i) largest[i % 4] = fmaxf(largest[i % 4], scores_[i]);
    const float seen[] = {fmaxf(largest[0], largest[1]) * scale, fmaxf(largest[2], largest[3]) * scale};
    float (&shift)[2] = softmax_.shift;
    if (__any_sync(kAllLanes, seen[0] - shift[0] > headroom_of(T) || seen[1] - shift[1] > headroom_of(T)) == 0) {
      return false;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(shift[half], largest_of_lanes<1, 4>(seen[half]));
      shrink_[half] = fast_exp2(shift[half] - raised);
      shift[half] = raised;
      softmax_.weight[half] *= shrink_[half];
    }
    return true;
  }

  __device__ __forceinline__ void clear_sums() {
#pragma unroll
    for (int i = 0; i < D / 2; ++i) out_[i] = 0;
  }

  __device__ __forceinline__ void pack_weights() {
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) {
      weights_[i / 4][i % 4] = pack_halves(exponentials()[2 * i], exponentials()[(2 * i) + 1], T);
    }
  }

  __device__ __forceinline__ void write(int item, const RunningSoftmax& softmax) const {
    write_results<T, D>(args_, args_.list.items[item], first_query(), out_, softmax.shift, softmax.weight);
  }

  const PrefillArguments& args_;
  TileRing<D> ring_;
  int warp_ = warp_index();
  int item_ = uniform(args_.list.starts[blockIdx.x]);
  int end_item_ = uniform(args_.list.starts[blockIdx.x + 1]);
  /// The turn of the newest tile of keys.
  u32 turn_ = 0;
  /// How many of the item's tiles have no scores yet.
  int tiles_left_ = 0;
  /// The position of each query, less that of the next tile's first key.
  int age_[2] = {};
  float scale_ = score_scale(args_.scale_dim);
  RunningSoftmax softmax_;
  float shrink_[2] = {};
  float scores_[kScores];
  float exponentials_[kKeepsScores ? kScores : 1];
  Fragment weights_[Layout::kPages];
  float out_[D / 2];
};

}  // namespace halfweight::gpu
