// Owners for CUDA's handles and memory, and the check for its calls. A HIP build knows them by the same names.
#pragma once

#ifdef HALFWEIGHT_HIP
#include "backend/gpu/runtime/amd/names.h"
#else
#include <cuda_runtime.h>
#endif

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "base/interface.h"
#include "halfweight/error.h"

namespace halfweight::gpu {

/// Throws unless `status` is success. `action` completes "the GPU failed while ...".
void check(cudaError_t status, const char* action);

/// Makes the first visible GPU the thread's current one for as long as it lives: the caller, or a library such as
/// PyTorch, may have chosen another. Every entry into the back end holds one.
class DeviceScope : Immovable {
 public:
  DeviceScope() {
    if (cudaGetDevice(&previous_) == cudaSuccess && previous_ != 0) cudaSetDevice(0);
  }
  ~DeviceScope() {
    if (previous_ != 0) cudaSetDevice(previous_);
  }

 private:
  int previous_ = 0;
};

template <auto Destroy>
struct Destroyer {
  template <typename T>
  void operator()(T* handle) const {
    Destroy(handle);
  }
};

template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

Stream make_stream();
Event make_event(unsigned flags = cudaEventDisableTiming);
void synchronize(cudaStream_t stream);

struct DeviceMemory {
  /// Zeroed, and visible to every stream.
  static void* allocate(std::size_t bytes);
  /// No queued work may use the memory any more.
  static void release(void* data);
  /// While the result lives, released memory is kept for later allocations, if the vendor's allocator can do that.
  static std::shared_ptr<void> retain();

 private:
  /// Ready for work on `cudaStreamPerThread`.
  static void* reserve(std::size_t bytes);
};

struct PinnedMemory {
  static void* allocate(std::size_t bytes);
  static void release(void* data);
};

template <typename T, typename Memory>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::size_t size)
      : data_(size == 0 ? nullptr : static_cast<T*>(Memory::allocate(size * sizeof(T)))), size_(size) {}

  /// Null if the buffer is empty.
  [[nodiscard]] T* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::size_t bytes() const { return size_ * sizeof(T); }

 private:
  Owned<T*, Memory::release> data_;
  std::size_t size_ = 0;
};

template <typename T>
using DeviceBuffer = Buffer<T, DeviceMemory>;
template <typename T>
using PinnedBuffer = Buffer<T, PinnedMemory>;

/// Empty boxes for kernels/sync/mailbox.cuh, visible to every stream. Each launch leaves them as it found them.
DeviceBuffer<float> make_mailboxes(std::size_t floats);

/// Queues a copy of `count` values in any direction.
template <typename T>
void copy(T* to, const T* from, std::size_t count, cudaStream_t stream) {
  if (count > 0) check(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDefault, stream), "copying memory");
}

/// Copies values into a new buffer and waits for them to arrive.
template <typename T>
DeviceBuffer<T> upload(const std::vector<T>& values, cudaStream_t stream) {
  DeviceBuffer<T> buffer(values.size());
  copy(buffer.data(), values.data(), values.size(), stream);
  synchronize(stream);
  return buffer;
}

/// Waits for the stream and returns `count` values.
template <typename T>
std::vector<T> download(const T* from, std::size_t count, cudaStream_t stream) {
  std::vector<T> values(count);
  copy(values.data(), from, count, stream);
  synchronize(stream);
  return values;
}

}  // namespace halfweight::gpu
