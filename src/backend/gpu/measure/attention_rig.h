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
  int window = 0;
  /// The requests with one new token come first.
  std::vector<Request> requests;

  /// A batch of equal requests. Of the `context` tokens of each, the last is new, or with `prefill` all are.
  static AttentionProblem uniform(const HeadShape& shape, DType dtype, int batch, int context, bool prefill);
  [[nodiscard]] int pages() const;
  [[nodiscard]] std::int64_t cache_values() const { return shape.cache_layout().page_values() * pages(); }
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

  /// [token][q, k, v, each padded to its pitch].
  [[nodiscard]] const DeviceBuffer<float>& qkv() const { return qkv_; }
  [[nodiscard]] int qkv_pitch() const;
  /// All copies of the cache, one after another.
  [[nodiscard]] const DeviceBuffer<Half>& cache() const { return cache_; }
  /// Where a key lies in `cache`, which is laid out as one copy is.
  [[nodiscard]] Half* key(Half* cache, int request, int position, int kv_head) const;
  /// [token][pitch].
  [[nodiscard]] const DeviceBuffer<Half>& out() const { return out_; }
  /// Waits, and returns the heads that were recomputed so far.
  [[nodiscard]] std::int64_t fallbacks() const;

  void launch(bool unified_softmax, int cache_copy = 0) const;
  /// Returns the microseconds per call, over a series of dependent calls that rotate through the copies.
  [[nodiscard]] double time(bool unified_softmax) const;

 private:
  AttentionProblem problem_;
  int cache_copies_;
  Stream stream_;
  std::vector<int> pages_;
  /// Its segments point into `pages_`.
  Step step_;
  StepShape step_shape_;
  std::vector<int> splits_;
  DeviceBuffer<std::byte> tables_;
  DeviceBuffer<float> mailboxes_;
  DeviceBuffer<float> rope_frequencies_;
  DeviceBuffer<float> qkv_;
  DeviceBuffer<Half> cache_;
  DeviceBuffer<Half> queries_;
  DeviceBuffer<Half> out_;
  DeviceBuffer<unsigned long long> fallbacks_{1};
};

}  // namespace halfweight::gpu
