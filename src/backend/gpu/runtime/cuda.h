// Owners for CUDA's handles and memory, and the check for its calls. A HIP build knows them by the same names.
#pragma once

#ifdef HALFWEIGHT_HIP
#include "backend/gpu/runtime/amd/names.h"
#else
#include <cuda_runtime.h>
#endif

#include <cstddef>
#include <memory>
#include <type_traits>
#include <vector>

#include "base/interface.h"
#include "base/portable.h"
#include "halfweight/error.h"

namespace halfweight::gpu {

/// Rows of activations and of unpacked matrices are padded to a multiple of this many values: their pitch.
inline constexpr int kPitchMultiple = 8;
HALFWEIGHT_SHARED constexpr int pitch_of(int columns) { return round_up(columns, kPitchMultiple); }

template <typename T>
HALFWEIGHT_SHARED constexpr T* row_at(T* matrix, std::int64_t row, int pitch) {
  return matrix + (row * pitch);
}

/// Throws unless `status` is success. `action` completes "the GPU failed while ...".
void check(cudaError_t status, const char* action);

template <auto Destroy>
struct Destroyer {
  template <typename T>
  void operator()(T* handle) const {
    Destroy(handle);
  }
};

template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;

Event make_event(unsigned flags = cudaEventDisableTiming);
void synchronize(cudaStream_t stream);

class Context;

/// Memory on the GPU that is current when it is allocated; see `DeviceScope`. It starts as zeros, for every stream.
struct DeviceMemory {
  Context* context = nullptr;

  void* allocate(std::size_t bytes);
  /// Frees the memory, whichever GPU is current. No queued work may use it any more.
  void operator()(void* data) const;
};

struct PinnedMemory {
  static void* allocate(std::size_t bytes);
  void operator()(void* data) const { cudaFreeHost(data); }
};

template <typename T, typename Memory>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::size_t size) : size_(size) {
    if (size > 0) data_.reset(static_cast<T*>(data_.get_deleter().allocate(bytes())));
  }

  /// Null if the buffer is empty.
  [[nodiscard]] T* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::size_t bytes() const { return size_ * sizeof(T); }

 private:
  std::unique_ptr<T, Memory> data_;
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
