// Chooses a device, and tells the layers above what they need to know of it.
#pragma once

#include <memory>
#include <string_view>

#include "backend/backend.h"
#include "model/plan.h"

namespace halfweight {

/// Turns `kAuto` into a device, and refuses `kCuda` with the reason where it cannot run.
Device resolve_device(Device device);

/// For work that only the GPU can do. Throws `InvalidArgument`, starting with `refusal`, unless `device` leads to one.
void require_gpu(Device device, std::string_view refusal, int ordinal = 0);

/// The sizes that suit a device, where the options leave them open.
struct DeviceDefaults {
  /// The most requests that run at once.
  int slots = 0;
  int step_tokens = 0;
  int step_samples = 0;
  /// A server's `EngineOptions::max_mixed_tokens`.
  int mixed_tokens = 0;
  /// A step takes about as long as if it were padded to a multiple of this many tokens.
  int token_multiple = 1;
  /// Drafts fill a step up to this many tokens. Past that, a row costs too much of a step to spend on a guess.
  int verified_tokens = 0;
  /// The size of the KV cache, or 0 where it follows `EngineOptions::gpu_memory_utilization`.
  std::int64_t cache_bytes = 0;
};

/// `device` is resolved, here and below.
DeviceDefaults defaults_of(Device device);

/// All of a GPU's memory, or 0 for the CPU.
std::int64_t gpu_memory_of(Device device);

/// Loads a whole model's weights.
std::unique_ptr<Backend> make_backend(Device device, const Plan& plan, const TensorSource& tensors,
                                      const BackendOptions& options, const Progress& progress);

/// About how much memory a matrix takes on the CPU.
std::int64_t bytes_on_cpu(const PlannedMatrix& matrix, std::int64_t nonzeros, DType dtype);

}  // namespace halfweight
