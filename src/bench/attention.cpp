#include <array>

#include "backend/devices.h"
#include "backend/timing.h"
#include "bench/batches.h"
#include "halfweight/bench.h"
#include "model/model.h"

namespace halfweight {
namespace {

constexpr int kMostHeads = 1024;
constexpr int kMostSequences = 4096;
constexpr int kMostCachedTokens = 1 << 24;
constexpr int kMostPromptTokens = 1 << 17;

/// Batch and context.
using Size = std::array<int, 2>;

std::vector<Size> sizes_of(const AttentionWorkload& workload) {
  if (workload.batches.empty() && workload.contexts.empty()) {
    if (workload.prefill) return {{1, 1024}, {1, 4096}, {1, 16384}, {8, 1024}};
    return {{1, 1024}, {1, 8192}, {1, 32768}, {16, 1024}, {64, 2048}};
  }
  const AttentionCase usual;
  std::vector<Size> sizes;
  for (const int batch : workload.batches.empty() ? std::vector{usual.batch} : workload.batches) {
    for (const int context : workload.contexts.empty() ? std::vector{usual.context} : workload.contexts) {
      sizes.push_back({batch, context});
    }
  }
  return sizes;
}

void check(const AttentionCase& size, bool prefill) {
  require(size.heads >= 1 && size.heads <= kMostHeads, "heads", size.heads, "from 1 to ", kMostHeads);
  require(size.kv_heads >= 1 && size.heads % size.kv_heads == 0, "kv_heads", size.kv_heads, "a divisor of the ",
          size.heads, " heads");
  require(size.head_dim >= 2 && size.head_dim % 2 == 0, "head_dim", size.head_dim, "even and above 0");
  check_batches(std::span(&size.batch, 1), kMostSequences);
  const int least = prefill ? 2 : 1;
  const int most = (prefill ? kMostPromptTokens : kMostCachedTokens) / size.batch;
  require(size.context >= least && size.context <= most, "a context", size.context, "from ", least, " to ", most,
          " at a batch of ", size.batch);
}

std::vector<AttentionCase> cases_of(const AttentionWorkload& workload) {
  AttentionCase size;
  size.heads = workload.heads.value_or(size.heads);
  size.kv_heads = workload.kv_heads.value_or(size.kv_heads);
  size.head_dim = workload.head_dim.value_or(size.head_dim);
  std::vector<AttentionCase> cases;
  for (const auto [batch, context] : sizes_of(workload)) {
    size.batch = batch;
    size.context = context;
    check(size, workload.prefill);
    cases.push_back(size);
  }
  if (workload == AttentionWorkload{}) cases.push_back({.kv_heads = size.heads});  // Adds a case without GQA.
  return cases;
}

}  // namespace

AttentionReport bench_attention(const AttentionWorkload& workload, const EngineOptions& options,
                                const Progress& progress) {
  const std::vector<AttentionCase> cases = cases_of(workload);
  require_gpu(options.device, "bench attention times only the GPU's kernels");
  const DType dtype = options.dtype == DType::kAuto ? DType::kBFloat16 : options.dtype;
  const CacheType cache = options.kv_cache_dtype == KvCacheDType::kFp8 ? CacheType::kFp8 : CacheType::kHalf;
  return gpu::time_attention(cases, dtype, cache, workload.prefill, progress);
}

AttentionReport bench_attention(const ModelSource& source, AttentionWorkload workload, EngineOptions options,
                                const Progress& progress) {
  const Plan plan = open_model(source, options.dtype).plan;
  workload.heads = workload.heads.value_or(plan.heads);
  workload.kv_heads = workload.kv_heads.value_or(plan.kv_heads);
  workload.head_dim = workload.head_dim.value_or(plan.head_dim);
  options.dtype = plan.dtype;
  return bench_attention(workload, options, progress);
}

}  // namespace halfweight
