// Times attention, beside the same with a running maximum and beside the time that reading the cache must take.
#include "backend/gpu/measure/attention_rig.h"
#include "backend/gpu/tuning/table.h"
#include "backend/timing.h"
#include "base/text.h"

namespace halfweight::gpu {

AttentionReport time_attention(std::span<const AttentionCase> cases, DType dtype, CacheType cache, bool prefill,
                               const Progress& progress) {
  Context& context = Context::of(kDefaultGpu);
  const DeviceScope scope(context);
  const OwnedStream stream{context};
  const Tuning tuning = load_tuning(context.device());
  AttentionReport report{.device_name = context.device().name, .dtype = dtype, .bytes_per_second = measure_bandwidth()};
  for (const AttentionCase& size : cases) {
    if (progress) progress("Timing", std::ssize(report.cases), std::ssize(cases));
    if (size.head_dim > kMaxHeadDim) {
      throw InvalidArgument(text("head_dim is ", size.head_dim, "; it must be at most ", kMaxHeadDim));
    }
    const HeadShape shape{.heads = size.heads, .kv_heads = size.kv_heads, .head_dim = size.head_dim};
    AttentionProblem problem = AttentionProblem::uniform(shape, dtype, size.batch, size.context, prefill);
    problem.cache = cache;
    if (prefill && dtype == DType::kBFloat16) problem.sum_type = dtype;  // As the GEMMs of long prompts leave them.
    const double cache_bytes =
        static_cast<double>(shape.cache_layout(cache).page_bytes()) / kPageTokens * size.batch * size.context;
    const AttentionRig rig =
        AttentionRig::for_timing(problem, tuning.attention_splits(context.device(), shape), stream.get());
    // Each key and each value is read once, and meets each query that sees it in a multiplication and an addition.
    const double channels = 2.0 * size.batch * size.context * size.head_dim;
    const double operations = 2 * channels * size.heads * (prefill ? (size.context + 1) / 2.0 : 1);
    const double microseconds = rig.time(true);
    report.cases.push_back({.size = size,
                            .microseconds = microseconds,
                            .synchronized_microseconds = prefill || cache == CacheType::kFp8 ||
                                                                 context.device().kernel_set == KernelSet::kPortable
                                                             ? std::nullopt
                                                             : std::optional(rig.time(false)),
                            .floor_microseconds = 1e6 * cache_bytes / report.bytes_per_second,
                            .operations = operations});
  }
  if (progress) progress("Timing", std::ssize(cases), std::ssize(cases));
  return report;
}

}  // namespace halfweight::gpu
