// Benchmarks. Each reports our time, a baseline's and the memory floor, from one run.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfweight/engine.h"
#include "halfweight/kernel_reports.h"
#include "halfweight/synthetic.h"
#include "halfweight/techniques.h"

namespace halfweight {

class ProfilingBackend;

struct DecodeWorkload {
  /// Each is run in turn on one loaded engine.
  std::vector<int> batches = {1};
  int prompt_tokens = 1024;
  int new_tokens = 128;
  /// With either, each batch is timed a second time with it. `top_p` samples at temperature 1.
  std::optional<float> top_p;
  std::optional<int> logprobs;
  /// Also runs a few steps apart from the timed ones, with those two settings, and reports their phases.
  bool profile = false;
};

struct DecodeReport {
  /// The part of a step that one kind of phase takes: from when its inputs are there until the next one's are.
  struct PhaseTime {
    /// "norm", "attention", "sampling", "head", "projection" or a `LinearReport::name`.
    std::string name;
    double microseconds = 0;
    /// Its weights, or the KV cache, at the speed of a plain read.
    double floor_microseconds = 0;
    /// The same for the mean layer. Unset outside the layers.
    std::optional<double> layer_microseconds;
    std::optional<double> layer_floor_microseconds;
  };
  struct Batch {
    int batch = 0;
    /// The timed steps: those after every request has its first token, each drawing one token for every request.
    int steps = 0;
    double step_microseconds = 0;
    /// Of the whole batch.
    double tokens_per_second = 0;
    /// If a step took as long as a plain read of its weights and its part of the KV cache.
    double floor_tokens_per_second = 0;
    /// The same with dense 16-bit weights.
    double baseline_tokens_per_second = 0;
    /// From adding the batch to a request's first token: the mean over the batch.
    double first_token_seconds = 0;
    /// With the workload's `top_p` and `logprobs`, if it has either. All the figures above are of greedy decoding.
    std::optional<double> sampled_step_microseconds;
    /// Empty unless the workload asks for a profile.
    std::vector<PhaseTime> phases;
  };
  EngineInfo engine;
  /// Of the whole run, with its warm-ups.
  EngineStats stats;
  double load_seconds = 0;
  /// The most GPU memory that this process had allocated at once, from the load on. CUDA's own context, code and graphs
  /// are not counted. Unset on the CPU.
  std::optional<std::int64_t> peak_gpu_bytes;
  /// The speed of a plain read of the device's memory.
  double bytes_per_second = 0;
  /// What the baseline is, in words.
  std::string baseline;
  std::vector<Batch> batches;
};

/// Times greedy decoding of random prompts through `Engine`, after a warm-up at each batch size.
DecodeReport bench_decode(const ModelSource& source, const DecodeWorkload& workload, const EngineOptions& options = {},
                          const Progress& progress = {}, const Techniques& techniques = {});

/// `bench_decode` for many workloads on one loaded model. It takes the options as they are: with prefix caching, no
/// prompt is processed again while the cache holds it, and the times to a first token mean nothing.
class DecodeBench {
 public:
  DecodeBench(const ModelSource& source, const EngineOptions& options, const Progress& progress = {},
              Techniques techniques = {});

  /// After an `InvalidArgument`, as for a batch that does not fit, it can run another workload.
  DecodeReport run(const DecodeWorkload& workload, const Progress& progress = {});

 private:
  DecodeReport::Batch measure(int batch, const DecodeWorkload& workload);

  ModelSource source_;
  /// What all runs have in common.
  DecodeReport loaded_;
  std::unique_ptr<Engine> engine_;
  /// The engine owns it.
  ProfilingBackend* backend_ = nullptr;
};

/// A matrix with generated weights. `rows` counts its outputs.
struct MatrixShape {
  int rows = 0;
  int columns = 0;
  double sparsity = 0.5;
  SyntheticMask mask = SyntheticMask::kWanda;
};

/// Times y = x W^T for each count of rows in `batches`. Of the options, the device, format and dtype apply.
/// `each_path` needs the GPU.
LinearReport bench_linear(const MatrixShape& matrix, const std::vector<int>& batches, const EngineOptions& options = {},
                          bool each_path = false);

/// The same for each matrix of a model's first block.
std::vector<LinearReport> bench_linear(const ModelSource& source, const std::vector<int>& batches,
                                       const EngineOptions& options = {}, const Progress& progress = {},
                                       bool each_path = false);

/// What is unset is the model's, or else that of `AttentionCase`.
struct AttentionWorkload {
  std::optional<int> heads;
  std::optional<int> kv_heads;
  std::optional<int> head_dim;
  /// Each batch is timed at each context. With neither, a standard set of cases is.
  std::vector<int> batches;
  std::vector<int> contexts;
  /// Causal attention of the whole context, in place of its last token's.
  bool prefill = false;

  bool operator==(const AttentionWorkload&) const = default;
};

/// Times one layer's attention on the GPU, from the qkv GEMM on, over a paged cache that never stays in the L2
/// cache. Of the options, the device and dtype apply.
AttentionReport bench_attention(const AttentionWorkload& workload, const EngineOptions& options = {},
                                const Progress& progress = {});

/// The same with a model's heads and type.
AttentionReport bench_attention(const ModelSource& source, AttentionWorkload workload, EngineOptions options = {},
                                const Progress& progress = {});

}  // namespace halfweight
