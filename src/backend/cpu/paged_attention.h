#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/memory.h"
#include "backend/cpu/weights.h"

namespace halfweight::cpu {

/// The KV cache, as [layer][KV head][page], and all of `Attend` that follows its matrix, on all threads.
class PagedAttention {
 public:
  PagedAttention(const Kernels& kernels, const Plan& plan, std::int64_t max_tokens);

  /// One page, over all layers.
  [[nodiscard]] std::int64_t page_bytes() const;
  void allocate(int pages);

  /// Works out what the layers of a step share. `segments` must outlive the step.
  void begin_step(std::span<const Segment> segments);
  /// Of a token of the step.
  [[nodiscard]] int position(std::int64_t token) const { return places_[token].position; }
  /// `qkv` and `out` have a row for each token; `qkv` is changed.
  void run(const Attend& attend, const OperationWeights& weights, float* qkv, float* out);

 private:
  /// Some of a segment's queries, for each KV head.
  struct Share {
    const Segment* segment = nullptr;
    std::int64_t first_token = 0;
    std::int64_t first_row = 0;
    std::int64_t rows = 0;
  };
  struct Place {
    int position = 0;
    int page = 0;
  };

  [[nodiscard]] Half* head_cache(int layer, std::int64_t kv_head);
  void turn(const Normalizer& norm, std::int64_t token, float* head) const;
  void append(int layer, const OperationWeights& weights, std::int64_t token, float* qkv);

  const Kernels* kernels_;
  DType dtype_;
  std::int64_t heads_;
  std::int64_t kv_heads_;
  std::int64_t head_dim_;
  std::int64_t layers_;
  Rope rope_;
  PageShape shape_;
  std::int64_t pages_ = 0;
  Buffer<Half> cache_;

  std::vector<Place> places_;
  std::vector<Share> shares_;
  /// For each token, its scaled cosines and then its scaled sines.
  Buffer<float> turns_;
};

}  // namespace halfweight::cpu
