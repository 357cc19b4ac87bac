#include "backend/gpu/measure/attention_rig.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/gpu/measure/workload.h"
#include "format/fp8_cache.h"

namespace halfweight::gpu {
namespace {

constexpr int kMinDecodeCalls = 20;
// The ratio of one RoPE frequency to the one before it, as in Llama 2.
constexpr float kRopeRatio = 0.866F;

}  // namespace

AttentionProblem AttentionProblem::uniform(const HeadShape& shape, DType dtype, int batch, int context, bool prefill) {
  const int count = prefill ? context : 1;
  return {.shape = shape, .dtype = dtype, .requests = std::vector(batch, Request{context - count, count})};
}

int AttentionProblem::pages() const {
  return std::transform_reduce(requests.begin(), requests.end(), 0, std::plus{}, pages_of<Request>);
}

AttentionRig::AttentionRig(AttentionProblem problem, int attention_splits, int cache_copies, Stream stream)
    : problem_(std::move(problem)),
      cache_copies_(cache_copies),
      stream_(stream),
      pages_(problem_.pages()),
      sinks_(upload(problem_.sinks, stream)),
      cache_(problem_.cache_bytes() * cache_copies) {
  std::iota(pages_.begin(), pages_.end(), 0);
  std::ranges::shuffle(pages_, std::minstd_rand(1));
  std::span<const int> free_pages = pages_;
  for (const AttentionProblem::Request& request : problem_.requests) {
    step_.segments.push_back({.slot = static_cast<int>(step_.segments.size()),
                              .position = request.position,
                              .count = request.count,
                              .pages = free_pages.first(pages_of(request))});
    free_pages = free_pages.subspan(pages_of(request));
  }
  set_splits(attention_splits);

  const HeadShape& shape = problem_.shape;
  const std::size_t rows = step_shape_.rows;
  qkv_ = DeviceBuffer<float>(rows * qkv_pitch());
  queries_ = DeviceBuffer<Half>(rows * shape.heads * pitch_of(shape.head_dim));
  out_ = DeviceBuffer<Half>(rows * pitch_of(shape.heads * shape.head_dim));
}

AttentionRig AttentionRig::for_timing(const AttentionProblem& problem, int attention_splits, Stream stream) {
  AttentionRig rig(problem, attention_splits, copies_of(problem.cache_bytes()), stream);
  // Two values in bfloat16 also make a float of the same size.
  const DeviceBuffer<Half> sums(2 * rig.qkv_.size());
  fill_randomly(sums, DType::kBFloat16, stream);
  copy(reinterpret_cast<Half*>(rig.qkv_.data()), sums.data(), sums.size(), stream);
  rig.fill_cache_randomly();
  std::vector<float> frequencies(problem.shape.head_dim / 2);
  float frequency = 1;
  for (float& each : frequencies) each = std::exchange(frequency, frequency * kRopeRatio);
  rig.rope_frequencies_ = upload(frequencies, stream);
  return rig;
}

void AttentionRig::set_splits(int attention_splits) {
  BackendOptions bounds{.max_slots = static_cast<int>(step_.segments.size())};
  for (const Segment& segment : step_.segments) {
    bounds.max_tokens += segment.count;
    bounds.max_positions = std::max(bounds.max_positions, segment.position + segment.count);
  }
  const StepLayout layout(stream_.device(), bounds, {.heads = problem_.shape, .cache = problem_.cache},
                          {.items = attention_splits});
  std::vector<std::byte> tables(layout.max_bytes());
  step_shape_ = layout.write(step_, tables.data()).shape;

  splits_.assign(step_.segments.size(), 0);
  const DecodeItem* items = layout.locate(step_shape_, tables.data()).decode_items;
  for (const DecodeItem& item : std::span(items, step_shape_.decode_items)) {
    if (item.splits > 0) splits_[item.row] = item.splits;
  }

  synchronize(stream_);  // Earlier launches may still use what is replaced.
  mailboxes_ = make_mailboxes(problem_.shape.mailbox_floats(layout.largest().decode_items));
  scratch_ = DeviceBuffer<float>(problem_.shape.scratch_floats(step_shape_));
  table_memory_ = upload(tables, stream_);
  tables_ = layout.locate(step_shape_, table_memory_.data());
}

int AttentionRig::qkv_pitch() const {
  const HeadShape& shape = problem_.shape;
  return pitch_of(shape.heads * shape.head_dim) + (2 * pitch_of(shape.kv_heads * shape.head_dim));
}

void AttentionRig::fill_cache_randomly() const {
  const DeviceBuffer<Half> random(problem_.cache_bytes() / sizeof(Half));
  fill_randomly(random, problem_.dtype, stream_);
  const int scale_bytes = problem_.shape.cache_layout(problem_.cache).page_scale_bytes() * problem_.pages();
  for (int index = 0; index < cache_copies_; ++index) {
    std::byte* const first = cache_.data() + (problem_.cache_bytes() * index);
    copy(first, reinterpret_cast<const std::byte*>(random.data()), random.bytes(), stream_);
    check(cudaMemsetAsync(first + random.bytes() - scale_bytes, format::CacheScale::of(1).code, scale_bytes, stream_),
          "filling a cache");
  }
  synchronize(stream_);
}

std::int64_t AttentionRig::fallbacks() const {
  return static_cast<std::int64_t>(download(fallbacks_.data(), 1, stream_).front());
}

void AttentionRig::launch(bool unified_softmax, int cache_copy) const {
  const AttentionArguments args{
      .shape = problem_.shape,
      .dtype = problem_.dtype,
      .cache_type = problem_.cache,
      .unified_softmax = unified_softmax,
      .window = problem_.window,
      .tables = tables_,
      .qkv = {.data = qkv_.data(), .schedule = {.sum_type = problem_.sum_type}, .pitch = qkv_pitch()},
      .rope_frequencies = rope_frequencies_.data(),
      .rope_pairs = static_cast<int>(rope_frequencies_.size()),
      .cache = cache_.data() + (cache_.size() / cache_copies_ * cache_copy),
      .cache_pages = static_cast<int>(pages_.size()),
      .scale_dim = static_cast<float>(problem_.shape.head_dim),
      .score_cap = problem_.score_cap,
      .sinks = sinks_.data(),
      .queries = queries_.data(),
      .scratch = scratch_.data(),
      .mailboxes = mailboxes_.data(),
      .fallbacks = fallbacks_.data(),
      .out = out_.data()};
  launch_attention(args, step_shape_, stream_);
}

double AttentionRig::time(bool unified_softmax) const {
  const int calls = step_shape_.prefill_blocks > 0 ? cache_copies_ : round_up(kMinDecodeCalls, cache_copies_);
  return time_calls(calls, stream_, [&](int i) { launch(unified_softmax, i % cache_copies_); });
}

}  // namespace halfweight::gpu
