// CUDA's memory pool packs allocations tightly, where cudaMalloc would round each matrix up to 2 MiB.
#include <limits>

#include "backend/gpu/runtime/allocator.h"
#include "backend/gpu/runtime/cuda.h"
#include "base/text.h"

namespace halfweight::gpu {
namespace {

class PoolAllocator final : public Allocator {
 public:
  explicit PoolAllocator(int ordinal) : ordinal_(ordinal) {}

  void* reserve(std::size_t bytes) override {
    void* data = nullptr;
    check(cudaMallocAsync(&data, bytes, cudaStreamPerThread), "allocating");
    return data;
  }

  void release(void* data) override {
    cudaFreeAsync(data, cudaStreamPerThread);
    cudaStreamSynchronize(cudaStreamPerThread);  // Hands the memory back to the driver.
  }

  std::shared_ptr<void> retain() override {
    std::uint64_t previous = get(cudaMemPoolAttrReleaseThreshold);
    set(cudaMemPoolAttrReleaseThreshold, std::numeric_limits<std::uint64_t>::max());
    return {pool(), [previous](cudaMemPool_t retaining) mutable {
              cudaMemPoolSetAttribute(retaining, cudaMemPoolAttrReleaseThreshold, &previous);
              cudaMemPoolTrimTo(retaining, previous);
            }};
  }

  std::int64_t peak_bytes() override { return static_cast<std::int64_t>(get(cudaMemPoolAttrReservedMemHigh)); }
  void reset_peak_bytes() override { set(cudaMemPoolAttrReservedMemHigh, 0); }

 private:
  [[nodiscard]] cudaMemPool_t pool() const {
    cudaMemPool_t pool = nullptr;
    check(cudaDeviceGetMemPool(&pool, ordinal_), "finding its memory pool");
    return pool;
  }
  [[nodiscard]] std::uint64_t get(cudaMemPoolAttr attribute) const {
    std::uint64_t value = 0;
    check(cudaMemPoolGetAttribute(pool(), attribute, &value), "looking at its memory pool");
    return value;
  }
  void set(cudaMemPoolAttr attribute, std::uint64_t value) const {
    check(cudaMemPoolSetAttribute(pool(), attribute, &value), "setting up its memory pool");
  }

  int ordinal_;
};

}  // namespace

std::unique_ptr<Allocator> make_pool_allocator(int ordinal) {
  const std::string setting = environment("HALFWEIGHT_GPU_MEMORY_POOL");
  if (setting == "0") return nullptr;
  if (!setting.empty() && setting != "1") {
    throw InvalidArgument(text("HALFWEIGHT_GPU_MEMORY_POOL is '", setting, "'; set it to 0 or 1"));
  }
  int supported = 0;  // Some virtual GPUs have no pools.
  check(cudaDeviceGetAttribute(&supported, cudaDevAttrMemoryPoolsSupported, ordinal), "starting up");
  return supported != 0 ? std::make_unique<PoolAllocator>(ordinal) : nullptr;
}

}  // namespace halfweight::gpu
