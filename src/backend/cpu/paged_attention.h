#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/weights.h"
#include "base/memory.h"

namespace halfweight::cpu {

/// Owns the KV cache, as [layer][KV head][page]. Applies RoPE, fills the cache and attends, on all threads.
class PagedAttention {
 public:
  /// The plan must outlive this.
  PagedAttention(const Kernels& kernels, const Plan& plan, std::int64_t max_tokens);

  /// The size of one page, summed over all layers.
  [[nodiscard]] std::int64_t page_bytes() const;
  void allocate(int pages);

  /// Works out what the layers of a step share. `segments` must outlive the step.
  void begin_step(std::span<const Segment> segments);
  [[nodiscard]] std::int64_t tokens() const { return std::ssize(places_); }
  /// The position of a token of the step.
  [[nodiscard]] int position(std::int64_t token) const { return places_[token].position; }
  /// `qkv` and `out` have a row for each token; `qkv` is changed.
  void run(std::size_t layer, const Weights& weights, float* qkv, float* out);

 private:
  /// A range of a segment's queries. It makes one task for each KV head.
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

  [[nodiscard]] Half* head_cache(std::size_t layer, std::int64_t kv_head);
  /// The scaled cosines of a token's angles, and then their scaled sines.
  [[nodiscard]] float* rotations(RopeId rope, std::int64_t token);
  void rotate(RopeId rope, const Normalizer& norm, std::int64_t token, float* head);
  void append(std::size_t layer, const Weights& weights, std::int64_t token, float* qkv);

  const Kernels* kernels_;
  const Plan* plan_;
  std::int64_t heads_;
  std::int64_t kv_heads_;
  std::int64_t head_dim_;
  PageShape shape_;
  std::int64_t pages_ = 0;
  Buffer<Half> cache_;

  std::vector<Place> places_;
  std::vector<Share> shares_;
  Buffer<float> rotations_;
};

}  // namespace halfweight::cpu
