#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "halfweight/techniques.h"  // IWYU pragma: export

namespace halfweight {

enum class Device : std::uint8_t { kAuto, kCpu, kCuda };

/// The family of weight layouts. `kAuto` chooses for each matrix.
enum class Format : std::uint8_t { kAuto, kBitmap, kDense, kThreeLayer };

/// Whether weights are rounded as they are loaded. All but `kExact` are lossy; zeros stay zeros. The matrices of a
/// quantized checkpoint are never rounded again: there `kInt8` rounds only a plain head, and `kInt4` and `kFp8` are
/// refused unless the checkpoint has those values already.
enum class Values : std::uint8_t {
  /// The checkpoint's own values, also when it is quantized.
  kExact,
  /// The blocks and the head get 255 levels, evenly spaced up to a row's largest magnitude. It does not go with
  /// `Format::kThreeLayer`.
  kInt8,
  /// The blocks get 16 levels, with a scale for each 128 columns of a row, or for 64 or 32 if the width needs it. This
  /// and `kFp8` go with `Format::kAuto` and `Format::kDense`.
  kInt4,
  /// The blocks get e4m3 values, with a scale for each row.
  kFp8,
};

/// The 16-bit type of weights, activations and the KV cache. `kAuto` is the checkpoint's, or bfloat16 for float32.
enum class DType : std::uint8_t { kAuto, kBFloat16, kFloat16 };

/// The precision in which the blocks' GEMMs take their inputs. It goes with any `Values`.
enum class Activations : std::uint8_t {
  /// `kExact`, unless the checkpoint declares FP8 activations.
  kAuto,
  kExact,
  /// Steps with many tokens, which arithmetic limits, multiply in e4m3. It is lossy, and needs no calibration.
  kFp8,
};

/// How the KV cache holds keys and values.
enum class KvCacheDType : std::uint8_t {
  /// The model's 16-bit type.
  kAuto,
  /// e4m3, which holds about twice the tokens. It is lossy, and needs no calibration.
  kFp8,
};

struct ModelGenerator;

/// A Hugging Face checkpoint folder, or the generated weights of halfweight/synthetic.h.
struct ModelSource {
  ModelSource() = default;
  template <std::convertible_to<std::filesystem::path> Path>
  ModelSource(const Path& folder) : name(folder) {}  // NOLINT(*-explicit-constructor,*-pass-by-value)

  /// The folder, or what messages call the generated model.
  std::filesystem::path name;
  /// Makes the generated model. It is null for a folder.
  std::shared_ptr<const ModelGenerator> generator;
};

/// Reports long work on the calling thread. An exception thrown from it cancels that work.
using Progress = std::function<void(std::string_view stage, std::int64_t done, std::int64_t total)>;

struct EngineOptions {
  Device device = Device::kAuto;
  Format format = Format::kAuto;
  Values values = Values::kExact;
  DType dtype = DType::kAuto;
  /// The longest prompt plus output. 0 is the model's own limit, capped to fit the KV cache.
  int max_model_len = 0;
  /// The size of the KV cache. 0 follows `gpu_memory_utilization` on a GPU and is a modest fixed size on the CPU.
  std::int64_t kv_cache_tokens = 0;
  /// The KV cache's share of the GPU memory that is free after weights, scratch and graphs.
  double gpu_memory_utilization = 0.9;
  /// The most requests that run at once. 0 suits the device.
  int max_num_seqs = 256;
  /// The most tokens in one step; longer prompts are processed in chunks. 0 suits the device.
  int max_num_batched_tokens = 0;
  /// The most prompt tokens in a step while other requests decode, which bounds how long those wait. A token late in a
  /// prompt counts for more, as its attention costs more. 0 suits the device, except in an `Engine`, where it is no
  /// limit.
  int max_mixed_tokens = 0;
  /// Whether a request reuses the KV cache of earlier ones that began with the same tokens.
  bool enable_prefix_caching = true;
  /// Speculative decoding by prompt lookup: the most tokens that a request guesses in a step, up to 7. 0 is off.
  int num_speculative_tokens = 0;
  Activations activations = Activations::kAuto;
  KvCacheDType kv_cache_dtype = KvCacheDType::kAuto;
};

/// Whether this build has the CUDA back end and this machine has a GPU that it supports.
[[nodiscard]] bool cuda_available();

/// Returns the reason why `Device::kAuto` passes over the GPU, if `device` is that and it does. A build without GPU
/// support gives a reason only on a machine that has a GPU.
[[nodiscard]] std::vector<std::string> device_notices(Device device);

}  // namespace halfweight
