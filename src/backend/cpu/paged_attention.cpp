#include "backend/cpu/paged_attention.h"

#include <cmath>

#include "backend/cpu/tasks.h"
#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight::cpu {

PagedAttention::PagedAttention(const Kernels& kernels, const Plan& plan, const BackendOptions& options)
    : kernels_(&kernels),
      plan_(&plan),
      heads_(plan.heads),
      kv_heads_(plan.kv_heads),
      head_dim_(plan.head_dim),
      groups_(cache_groups(plan, options.frees_windows)),
      shape_{head_dim_, plan.blocks.empty() ? CacheType::kHalf : plan.blocks.front().attention.cache},
      rotations_(options.max_tokens * std::ssize(plan.ropes) * head_dim_) {
  if (head_dim_ > kMaxHeadDim || head_dim_ % 2 != 0) {
    throw Error(text("head size ", head_dim_, " is not supported; use a model with an even one up to ", kMaxHeadDim));
  }
  places_.reserve(options.max_tokens);
  shares_.reserve(options.max_tokens * (heads_ / kv_heads_));
}

std::int64_t PagedAttention::page_bytes() const { return groups_.layers * kv_heads_ * shape_.bytes(); }

void PagedAttention::allocate(int pages) {
  require_memory(pages * page_bytes(), "the KV cache", "lower --kv-cache-tokens");
  pages_ = pages;
  cache_ = Buffer<std::byte>(pages * page_bytes());
}

void PagedAttention::repeat_pages(int pages) {
  run_tasks(groups_.layers * kv_heads_, [&](std::int64_t head) {
    std::byte* const first = cache_.data() + (head * pages_ * shape_.bytes());
    for (std::int64_t page = pages; page < pages_; page += pages)
      std::copy_n(first, std::min<std::int64_t>(pages, pages_ - page) * shape_.bytes(),
                  first + (page * shape_.bytes()));
  });
}

std::byte* PagedAttention::head_cache(std::size_t layer, std::int64_t kv_head) {
  return cache_.data() + (((groups_.places[layer].layer * kv_heads_) + kv_head) * pages_ * shape_.bytes());
}

float* PagedAttention::rotations(RopeId rope, std::int64_t token) {
  return rotations_.data() + (((token * plan_->ropes.size()) + rope) * head_dim_);
}

void PagedAttention::begin_step(std::span<const Segment> segments) {
  places_.clear();
  for (const Segment& segment : segments) {
    for (int position = segment.position; position < segment.position + segment.count; ++position) {
      places_.push_back({.segment = &segment, .position = position});
    }
  }

  // Queries that share a task share the reading of the cache; a small step gives that up to occupy every thread.
  const std::int64_t rows_per_task = std::clamp<std::int64_t>(tokens() * heads_ / thread_count(), 1, kTaskQueries);
  shares_.clear();
  std::int64_t first_token = 0;
  for (const Segment& segment : segments) {
    const std::int64_t rows = segment.count * (heads_ / kv_heads_);
    for (std::int64_t row = 0; row < rows; row += rows_per_task) {
      shares_.push_back({&segment, first_token, row, std::min(rows_per_task, rows - row)});
    }
    first_token += segment.count;
  }

  for_each_token(tokens(), [&](std::int64_t token) {
    for (RopeId id = 0; const Rope& rope : plan_->ropes) {
      const std::int64_t pairs = std::ssize(rope.frequencies);
      float* const cosines = rotations(id++, token);
      for (std::int64_t i = 0; i < pairs; ++i) {
        const float angle = static_cast<float>(places_[token].position) * rope.frequencies[i];
        cosines[i] = std::cos(angle) * rope.scale;
        cosines[pairs + i] = std::sin(angle) * rope.scale;
      }
    }
  });
}

void PagedAttention::rotate(RopeId rope, std::int64_t token, float* head) {
  const std::int64_t pairs = std::ssize(plan_->ropes[rope].frequencies);
  const bool adjacent = plan_->ropes[rope].adjacent;
  const std::int64_t stride = adjacent ? 2 : 1;
  float* partners = head + (adjacent ? 1 : pairs);
  const float* cosines = rotations(rope, token);
  const float* sines = cosines + pairs;
  for (std::int64_t i = 0; i < pairs; ++i) {
    const float low = head[i * stride];
    const float high = partners[i * stride];
    head[i * stride] = (low * cosines[i]) - (high * sines[i]);
    partners[i * stride] = (high * cosines[i]) + (low * sines[i]);
  }
}

void PagedAttention::prepare(const Attention& attention, const Normalizer& norm, std::int64_t token, float* heads,
                             std::int64_t count) {
  if (attention.norms_span_heads) norm.apply_in_place(*kernels_, heads);
  for (float* head = heads; head < heads + (count * head_dim_); head += head_dim_) {
    if (!attention.norms_span_heads) norm.apply_in_place(*kernels_, head);
    rotate(attention.rope, token, head);
  }
}

void PagedAttention::append(std::size_t layer, const Weights& weights, std::int64_t token, float* qkv) {
  const Attention& attention = plan_->blocks[layer].attention;
  const auto [segment, position] = places_[token];
  float* const keys = qkv + (heads_ * head_dim_);
  prepare(attention, weights.norms[attention.query_norm], token, qkv, heads_);
  prepare(attention, weights.norms[attention.key_norm], token, keys, kv_heads_);
  if (attention.query_growth != 0) {
    const int periods = position / attention.query_growth_period;
    const float factor = 1 + (attention.query_growth * std::log1p(static_cast<float>(periods)));
    for (float& channel : std::span(qkv, keys)) channel *= factor;
  }
  for (float* channel = keys; const float offset : weights.layers[layer].key_offsets) *channel++ -= offset;

  const int page = segment->table(groups_.places[layer].group)[position / kPageTokens];
  for (std::int64_t head = 0; head < kv_heads_; ++head) {
    const std::span<const float> key(keys + (head * head_dim_), head_dim_);
    const std::span<const float> value(key.data() + (kv_heads_ * head_dim_), head_dim_);
    std::byte* const to = head_cache(layer, head) + (page * shape_.bytes());
    switch (shape_.type) {
      case CacheType::kHalf:
        store(key.data(), value.data(), position % kPageTokens, reinterpret_cast<Half*>(to));
        break;
      case CacheType::kFp8:
        store(key, value, position % kPageTokens, reinterpret_cast<std::uint8_t*>(to));
    }
  }
}

void PagedAttention::store(const float* key, const float* value, std::int64_t lane, Half* page) const {
  kernels_->narrow(key, head_dim_, plan_->dtype, page + PageShape::key_at(lane, 0), kPageTokens);
  for (std::int64_t first = 0; first < head_dim_; first += kPanelRows) {
    kernels_->narrow(value + first, std::min(kPanelRows, head_dim_ - first), plan_->dtype,
                     page + shape_.value_at(lane, first), 1);
  }
}

void PagedAttention::store(std::span<const float> key, std::span<const float> value, std::int64_t lane,
                           std::uint8_t* page) const {
  const format::CacheScale key_scale = format::cache_scale(key);
  const format::CacheScale value_scale = format::cache_scale(value);
  page[shape_.key_scales() + lane] = key_scale.code;
  page[shape_.value_scales() + lane] = value_scale.code;
  for (std::int64_t c = 0; c < std::ssize(key); ++c) {
    page[PageShape::key_at(lane, c)] = key_scale.encode(key[c]);
    page[shape_.value_at(lane, c)] = value_scale.encode(value[c]);
  }
}

void PagedAttention::run(std::size_t layer, const Weights& weights, float* qkv, float* out) {
  const Attention& attention = plan_->blocks[layer].attention;
  const std::int64_t qkv_width = (heads_ + (2 * kv_heads_)) * head_dim_;
  const std::int64_t out_width = heads_ * head_dim_;
  const std::int64_t group = heads_ / kv_heads_;
  // Each task appends a page's worth of tokens, because the keys of neighbouring tokens share cache lines.
  for_each_token(
      tokens(), [&](std::int64_t token) { append(layer, weights, token, qkv + (token * qkv_width)); }, kPageTokens);

  const std::vector<float>& sinks = weights.layers[layer].sinks;
  const std::int64_t shares = std::ssize(shares_);
  run_tasks(shares * kv_heads_, [&](std::int64_t task) {
    // A prompt's last queries take longest, so they start first.
    const Share& share = shares_[shares - 1 - (task % shares)];
    const std::int64_t kv_head = task / shares;
    const std::int64_t first_channel = kv_head * group * head_dim_;
    kernels_->attend({.dtype = plan_->dtype,
                      .shape = shape_,
                      .group = group,
                      .scale_dim = attention.scale_dim,
                      .window = attention.window,
                      .score_cap = attention.score_cap,
                      .sinks = sinks.empty() ? nullptr : &sinks[kv_head * group],
                      .position = share.segment->position,
                      .first_row = share.first_row,
                      .rows = share.rows,
                      .cache = head_cache(layer, kv_head),
                      .pages = share.segment->table(groups_.places[layer].group).data(),
                      .queries = qkv + (share.first_token * qkv_width) + first_channel,
                      .query_stride = qkv_width,
                      .out = out + (share.first_token * out_width) + first_channel,
                      .out_stride = out_width});
  });
}

}  // namespace halfweight::cpu
