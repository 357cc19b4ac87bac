// One layer's attention outside a model, for tests, benchmarks and tuning.
#pragma once

#include <vector>

#include "backend/gpu/exec/step_layout.h"
#include "backend/gpu/kernels/attention/attention.h"

namespace halfweight::gpu {

struct AttentionProblem {
  /// A request's new tokens, which follow `position` cached ones.
  struct Request {
    int position = 0;
    int count = 1;
  };
  HeadShape shape;
  DType dtype = DType::kBFloat16;
  /// See `StreamK::sum_type`.
  DType sum_type = DType::kAuto;
  CacheType cache = CacheType::kHalf;
  /// See `Attention` for these three. `sinks` has a score for each head, or none.
  int window = 0;
  float score_cap = 0;
  std::vector<float> sinks;
  /// The requests with one new token come first.
  std::vector<Request> requests;

  /// A batch of equal requests. Of the `context` tokens of each, the last is new, or with `prefill` all are.
  static AttentionProblem uniform(const HeadShape& shape, DType dtype, int batch, int context, bool prefill);
  [[nodiscard]] int pages() const;
  [[nodiscard]] std::int64_t cache_bytes() const { return shape.cache_layout(cache).page_bytes() * pages(); }
};

/// Owns all that the kernels need: a plain qkv GEMM, copies of a cache whose pages are shuffled, and the step's
/// tables. There are no head norms. All values start as zeros, and there is no RoPE.
class AttentionRig {
 public:
  AttentionRig(AttentionProblem problem, int attention_splits, int cache_copies, Stream stream);
  /// A rig with random values, RoPE, and enough copies of the cache that none stays in L2.
  static AttentionRig for_timing(const AttentionProblem& problem, int attention_splits, Stream stream);

  /// Splits the contexts anew; see `StepLayout`.
  void set_splits(int attention_splits);
  [[nodiscard]] int splits(int request) const { return splits_[request]; }

  /// [token][q, k, v, each padded to its pitch]. Sums in bfloat16 fill its first half.
  [[nodiscard]] const DeviceBuffer<float>& qkv() const { return qkv_; }
  [[nodiscard]] int qkv_pitch() const;
  /// All copies of the cache, one after another.
  [[nodiscard]] const DeviceBuffer<std::byte>& cache() const { return cache_; }
  /// The page that holds a position of a request.
  [[nodiscard]] int page(int request, int position) const {
    return step_.segments[request].pages[position / kPageTokens];
  }
  /// [token][pitch].
  [[nodiscard]] const DeviceBuffer<Half>& out() const { return out_; }
  /// Waits, and returns the heads that were recomputed so far.
  [[nodiscard]] std::int64_t fallbacks() const;

  void launch(bool unified_softmax, int cache_copy = 0) const;
  /// Returns the microseconds per call, over a series of dependent calls that rotate through the copies.
  [[nodiscard]] double time(bool unified_softmax) const;

 private:
  void fill_cache_randomly() const;

  AttentionProblem problem_;
  int cache_copies_;
  Stream stream_;
  std::vector<int> pages_;
  /// Its segments point into `pages_`.
  Step step_;
  StepShape step_shape_;
  std::vector<int> splits_;
  DeviceBuffer<std::byte> table_memory_;
  StepTables tables_;
  DeviceBuffer<float> mailboxes_;
  DeviceBuffer<float> rope_frequencies_;
  DeviceBuffer<float> qkv_;
  DeviceBuffer<float> sinks_;
  DeviceBuffer<float> scratch_;
  DeviceBuffer<std::byte> cache_;
  DeviceBuffer<Half> queries_;
  DeviceBuffer<Half> out_;
  DeviceBuffer<unsigned long long> fallbacks_{1};
};

}  // namespace halfweight::gpu
