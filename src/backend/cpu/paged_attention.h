#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/weights.h"
#include "base/memory.h"

namespace halfweight::cpu {

/// Owns the KV cache, as [layer of a group][KV head][page]. Applies RoPE, fills the cache and attends, on all threads.
class PagedAttention {
 public:
  /// The plan must outlive this.
  PagedAttention(const Kernels& kernels, const Plan& plan, const BackendOptions& options);

  /// The size of one page, summed over the layers of a group.
  [[nodiscard]] std::int64_t page_bytes() const;
  void allocate(int pages);
  /// See `ProfilingBackend::repeat_pages`.
  void repeat_pages(int pages);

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
    const Segment* segment = nullptr;
    int position = 0;
  };

  [[nodiscard]] std::byte* head_cache(std::size_t layer, std::int64_t kv_head);
  /// The scaled cosines of a token's angles, and then their scaled sines.
  [[nodiscard]] float* rotations(RopeId rope, std::int64_t token);
  void rotate(RopeId rope, std::int64_t token, float* head);
  /// Applies a norm to `count` consecutive heads, and then RoPE.
  void prepare(const Attention& attention, const Normalizer& norm, std::int64_t token, float* heads,
               std::int64_t count);
  void append(std::size_t layer, const Weights& weights, std::int64_t token, float* qkv);
  /// These write one KV head's key and value for the token in place `lane` of a page.
  void store(const float* key, const float* value, std::int64_t lane, Half* page) const;
  void store(std::span<const float> key, std::span<const float> value, std::int64_t lane, std::uint8_t* page) const;

  const Kernels* kernels_;
  const Plan* plan_;
  std::int64_t heads_;
  std::int64_t kv_heads_;
  std::int64_t head_dim_;
  CacheGroups groups_;
  PageShape shape_;
  std::int64_t pages_ = 0;
  Buffer<std::byte> cache_;

  std::vector<Place> places_;
  std::vector<Share> shares_;
  Buffer<float> rotations_;
};

}  // namespace halfweight::cpu
