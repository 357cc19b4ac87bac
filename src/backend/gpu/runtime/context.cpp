#include "backend/gpu/runtime/context.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <mutex>
#include <typeindex>

#include "backend/gpu/gpu.h"
#include "backend/gpu/runtime/loaded_kernels.h"
#include "base/text.h"
#ifndef HALFWEIGHT_HIP
#include "backend/gpu/runtime/nvidia/driver.h"
#include "backend/gpu/runtime/nvidia/driver_api.h"
#endif

namespace halfweight::gpu {
namespace {

struct KernelSetInfo {
  std::string_view name;
  int shared_bytes;
};

/// In the order of `KernelSet`.
constexpr std::array<KernelSetInfo, 3> kKernelSets{
    {{"hopper", std::numeric_limits<int>::max()}, {"ampere", 99 * 1024}, {"portable", 64 * 1024}}};

KernelSet own_set([[maybe_unused]] const cudaDeviceProp& properties) {
#ifdef HALFWEIGHT_HIP
  return KernelSet::kPortable;
#else
  return properties.major == 9 ? KernelSet::kHopper : KernelSet::kAmpere;
#endif
}

KernelSet chosen_set(const cudaDeviceProp& properties) {
  const KernelSet own = own_set(properties);
  const std::string name = environment("HALFWEIGHT_GPU_KERNELS");
  if (name.empty()) return own;
  std::string choices;
  for (auto i = static_cast<std::size_t>(own); i < kKernelSets.size(); ++i) {
    if (kKernelSets[i].name == name) return static_cast<KernelSet>(i);
    choices += text(choices.empty() ? "" : " or ", kKernelSets[i].name);
  }
  throw InvalidArgument(text("HALFWEIGHT_GPU_KERNELS is '", name, "', but ", properties.name, " runs ", choices));
}

DeviceInfo describe(int ordinal) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "starting up");
  const KernelSet set = chosen_set(properties);
  const auto& [name, shared_bytes] = kKernelSets[static_cast<std::size_t>(set)];
  return {.name = text(properties.name, set == own_set(properties) ? "" : text(" (", name, " kernels)")),
          .kernel_set = set,
          .multiprocessors = properties.multiProcessorCount,
          .shared_bytes = std::min(static_cast<int>(properties.sharedMemPerBlockOptin), shared_bytes)};
}

}  // namespace

std::string obstacle(int ordinal) {
  cudaDeviceProp properties{};
  const cudaError_t status = cudaGetDeviceProperties(&properties, ordinal);
  if (status != cudaSuccess) cudaGetLastError();
#ifdef HALFWEIGHT_HIP
  if (status != cudaSuccess)
    return text("HIP finds no usable GPU (", cudaGetErrorString(status), "); check the AMD driver");
  const std::string_view with_features = properties.gcnArchName;
  const std::string_view name = with_features.substr(0, with_features.find(':'));
  for (const std::string_view built : {HALFWEIGHT_HIP_ARCHITECTURES}) {
    if (built.substr(0, built.find(':')) == name) return {};
  }
  return text("this build of halfweight has no kernels for ", name,
              "; reinstall it with the CMake option HALFWEIGHT_HIP_ARCHITECTURES=", name);
#else
  DriverReport report{.status = status, .major = properties.major, .minor = properties.minor, .name = properties.name};
  cudaDriverGetVersion(&report.driver_version);
  if (std::string problem = obstacle_in(report); !problem.empty()) return problem;
  const KernelSet set = chosen_set(properties);
  if (is_built(set)) return {};
  return text("this build of halfweight lacks the ", kKernelSets[static_cast<std::size_t>(set)].name, " kernels for ",
              properties.name, "; rebuild it with `make install KERNELS=all` or `pip install .`");
#endif
}

std::int64_t total_memory() {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, 0), "starting up");
  return static_cast<std::int64_t>(properties.totalGlobalMem);
}

struct Context::State {
  std::mutex mutex;
  std::map<std::type_index, void*> by_type;
#ifndef HALFWEIGHT_HIP
  CUcontext primary = nullptr;
#endif
};

Context::Context(int ordinal)
    : ordinal_(ordinal),
      device_(describe(ordinal)),
      allocator_(make_allocator(ordinal)),
      kernels_(new LoadedKernels(device_)),
      state_(new State) {
#ifndef HALFWEIGHT_HIP
  state_->primary = primary_context(ordinal);
#endif
}

Context& Context::of(int ordinal) {
  static std::mutex mutex;
  static auto& contexts =
      *new std::map<int, Context*>;  // Never destroyed, since a buffer or a layer may be static too.
  const std::scoped_lock lock(mutex);
  Context*& context = contexts[ordinal];
  if (context == nullptr) context = new Context(ordinal);
  return *context;
}

void* Context::find_or_make(const std::type_info& type, void* (*make)(Context&)) {
  const std::scoped_lock lock(state_->mutex);
  void*& object = state_->by_type[type];
  if (object == nullptr) object = make(*this);
  return object;
}

std::int64_t Context::free_bytes() const {
  const DeviceScope scope(*this);
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "starting up");
  return static_cast<std::int64_t>(free);
}

#ifdef HALFWEIGHT_HIP

DeviceScope::DeviceScope(const Context& context) {
  restores_ = cudaGetDevice(&previous_) == cudaSuccess && previous_ != context.ordinal();
  if (restores_) cudaSetDevice(context.ordinal());
}

DeviceScope::~DeviceScope() {
  if (restores_) cudaSetDevice(previous_);
}

#else

// Going back with cudaSetDevice would create a context on GPU 0, with its memory, in a thread that never chose a GPU.
DeviceScope::DeviceScope(const Context& context) {
  int current = 0;
  if (cudaGetDevice(&current) == cudaSuccess && current != context.ordinal())
    restores_ = push_context(context.state_->primary);
}

DeviceScope::~DeviceScope() {
  if (restores_) pop_context();
}

#endif

OwnedStream::OwnedStream(Context& context) : context_(&context) {
  const DeviceScope scope(context);
  cudaStream_t stream = nullptr;
  // The default priority is the lowest. It is left to work that should yield to this stream's, as exec/expander.h's
  // does.
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "starting up");
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "starting up");
  handle_.reset(stream);
}

void* DeviceMemory::allocate(std::size_t bytes) {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "allocating");
  context = &Context::of(ordinal);
  void* const data = context->allocator().reserve(bytes);
  check(cudaMemsetAsync(data, 0, bytes, cudaStreamPerThread), "clearing memory");
  synchronize(cudaStreamPerThread);
  return data;
}

void DeviceMemory::operator()(void* data) const {
  const DeviceScope scope(*context);
  context->allocator().release(data);
}

}  // namespace halfweight::gpu
