#include "backend/gpu/runtime/allocator.h"

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu::unpooled {
namespace {

struct Ledger {
  std::mutex mutex;
  std::unordered_map<void*, std::int64_t> sizes;
  std::int64_t held = 0;
  std::int64_t peak = 0;
};

Ledger& ledger() {
  static Ledger& instance = *new Ledger;  // Never destroyed, since a buffer may be static too.
  return instance;
}

}  // namespace

void* reserve(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocating");
  Ledger& book = ledger();
  const std::scoped_lock lock(book.mutex);
  book.held += book.sizes[data] = static_cast<std::int64_t>(bytes);
  book.peak = std::max(book.peak, book.held);
  return data;
}

void release(void* data) {
  {
    Ledger& book = ledger();
    const std::scoped_lock lock(book.mutex);
    book.held -= book.sizes.extract(data).mapped();
  }
  const DeviceScope device;
  cudaFree(data);
}

std::int64_t peak_bytes() {
  const std::scoped_lock lock(ledger().mutex);
  return ledger().peak;
}

void reset_peak_bytes() {
  const std::scoped_lock lock(ledger().mutex);
  ledger().peak = ledger().held;
}

}  // namespace halfweight::gpu::unpooled
