#pragma once

#include <typeinfo>

#include "backend/gpu/runtime/allocator.h"
#include "backend/gpu/runtime/cuda.h"
#include "backend/gpu/runtime/device_info.h"

namespace halfweight::gpu {

/// The GPU on which engines, pruning and benchmarks run. `CUDA_VISIBLE_DEVICES` decides which card that is.
inline constexpr int kDefaultGpu = 0;

class LoadedKernels;

/// All that the back end keeps for one GPU. It is thread-safe, and lasts as long as the process, as CUDA's state does.
class Context : Immovable {
 public:
  /// `ordinal` is the GPU's index among the visible ones.
  static Context& of(int ordinal);

  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] const DeviceInfo& device() const { return device_; }
  [[nodiscard]] Allocator& allocator() const { return *allocator_; }
  [[nodiscard]] LoadedKernels& kernels() const { return *kernels_; }
  [[nodiscard]] std::int64_t free_bytes() const;

  /// This GPU's only `T`, such as its BLAS handle. The first call makes it with `T(*this)`, which must not call this.
  template <typename T>
  T& shared() {
    return *static_cast<T*>(find_or_make(typeid(T), [](Context& context) -> void* { return new T(context); }));
  }

 private:
  friend class DeviceScope;
  struct State;

  explicit Context(int ordinal);
  void* find_or_make(const std::type_info& type, void* (*make)(Context&));

  int ordinal_;
  DeviceInfo device_;
  std::unique_ptr<Allocator> allocator_;
  LoadedKernels* kernels_;
  State* state_;
};

/// Makes a GPU the thread's current one for as long as it lives, since CUDA allocates and launches on the current GPU.
/// The caller, or a library such as PyTorch, may have chosen another, so every entry into the back end holds one.
class DeviceScope : Immovable {
 public:
  explicit DeviceScope(const Context& context);
  ~DeviceScope();

 private:
  bool restores_ = false;
#ifdef HALFWEIGHT_HIP
  int previous_ = 0;
#endif
};

/// A CUDA stream together with its GPU, which every launch takes. It owns neither.
struct Stream {
  Context* context = nullptr;
  cudaStream_t handle = nullptr;

  [[nodiscard]] const DeviceInfo& device() const { return context->device(); }
  operator cudaStream_t() const { return handle; }  // NOLINT(google-explicit-constructor): CUDA's calls take it.
};

class OwnedStream {
 public:
  OwnedStream() = default;
  explicit OwnedStream(Context& context);
  [[nodiscard]] Stream get() const { return {context_, handle_.get()}; }

 private:
  Context* context_ = nullptr;
  Owned<cudaStream_t, cudaStreamDestroy> handle_;
};

struct Grid {
  dim3 blocks;
  int threads = 0;
  std::size_t shared_bytes = 0;
  /// Hopper only. Blocks in a cluster, along x.
  unsigned cluster = 1;
  /// Hopper only. All blocks start together, once the kernels before have ended, and so may wait for each other.
  bool cooperative = false;
  /// Whether a cooperative kernel may still start before the one before it has ended. It cannot have clusters.
  bool starts_early = false;
};

/// Launches a kernel that has one parameter. It may use all the shared memory that the stream's `DeviceInfo` names.
void launch_kernel(const void* function, const Grid& grid, Stream stream, const void* parameter);

}  // namespace halfweight::gpu
