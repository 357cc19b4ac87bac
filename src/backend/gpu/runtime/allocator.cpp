#include "backend/gpu/runtime/allocator.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu {
namespace {

/// Takes each allocation straight from the driver. Its peak leaves out the driver's rounding.
class DriverAllocator final : public Allocator {
 public:
  void* reserve(std::size_t bytes) override {
    void* data = nullptr;
    check(cudaMalloc(&data, bytes), "allocating");
    const std::scoped_lock lock(mutex_);
    held_ += sizes_[data] = static_cast<std::int64_t>(bytes);
    peak_ = std::max(peak_.load(), held_.load());
    return data;
  }
  void release(void* data) override {
    {
      const std::scoped_lock lock(mutex_);
      held_ -= sizes_.extract(data).mapped();
    }
    cudaFree(data);
  }
  std::int64_t peak_bytes() override { return peak_; }
  void reset_peak_bytes() override { peak_ = held_.load(); }

 private:
  std::mutex mutex_;
  std::unordered_map<void*, std::int64_t> sizes_;
  std::atomic<std::int64_t> held_ = 0;
  std::atomic<std::int64_t> peak_ = 0;
};

}  // namespace

// HIP's pools are known to hand out memory that is later overwritten: https://github.com/ROCm/rocm-systems/issues/10943
std::unique_ptr<Allocator> make_allocator([[maybe_unused]] int ordinal) {
#ifndef HALFWEIGHT_HIP
  if (auto pool = make_pool_allocator(ordinal)) return pool;
#endif
  return std::make_unique<DriverAllocator>();
}

}  // namespace halfweight::gpu
