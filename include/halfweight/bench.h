// Each benchmark reports our time, a baseline's, and the memory floor: the time that just reading the same bytes takes.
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

struct ProfiledModel;

struct DecodeWorkload {
  /// The batch sizes to time, one after another on one loaded engine.
  std::vector<int> batches = {1};
  int prompt_tokens = 1024;
  int new_tokens = 128;
  /// If either is set, each batch is timed a second time with it. `top_p` samples at temperature 1.
  std::optional<float> top_p;
  std::optional<int> logprobs;
  /// Runs each batch once more, with `top_p` and `logprobs` if set, and reports where the time of its steps goes.
  bool profile = false;
};

struct DecodeReport {
  /// The time of one kind of phase. A phase lasts from when its inputs are ready until the next phase's are.
  struct PhaseTime {
    /// "norm", "attention", "sampling", "head", "projection" or a `LinearReport::name`.
    std::string name;
    double microseconds = 0;
    /// The time to read the phase's weights, or the KV cache, at the device's memory bandwidth.
    double floor_microseconds = 0;
    /// The two times above for an average layer. They are unset for a phase outside the layers.
    std::optional<double> layer_microseconds;
    std::optional<double> layer_floor_microseconds;
    /// The additions and multiplications of a GEMM or of attention in a step, with zeros counted.
    double operations = 0;
  };
  struct Batch {
    int batch = 0;
    /// The number of timed steps. They start once every request has its first token, and each decodes the whole batch.
    int steps = 0;
    double step_microseconds = 0;
    /// Counts the tokens of all requests.
    double tokens_per_second = 0;
    /// The speed if a step only read its weights and its part of the KV cache, at the device's memory bandwidth.
    double floor_tokens_per_second = 0;
    /// That floor for dense 16-bit weights.
    double baseline_tokens_per_second = 0;
    /// The mean time from adding the batch to a request's first token.
    double first_token_seconds = 0;
    /// A step's time with the workload's `top_p` and `logprobs`, if it has either. The figures above are greedy.
    std::optional<double> sampled_step_microseconds;
    /// Empty unless the workload asks for a profile.
    std::vector<PhaseTime> phases;
  };
  EngineInfo engine;
  /// Counts the whole run, warm-ups included.
  EngineStats stats;
  double load_seconds = 0;
  /// The most GPU memory that this process had allocated at once, from the load on. CUDA's own context, code and graphs
  /// are not counted. Unset on the CPU.
  std::optional<std::int64_t> peak_gpu_bytes;
  /// The device's measured memory bandwidth.
  double bytes_per_second = 0;
  /// What the baseline is, in words.
  std::string baseline;
  std::vector<Batch> batches;
};

/// Times greedy decoding of random prompts through `Engine`, after a warm-up at each batch size.
DecodeReport bench_decode(const ModelSource& source, const DecodeWorkload& workload, const EngineOptions& options = {},
                          const Progress& progress = {}, const Techniques& techniques = {});

/// Runs `bench_decode` for many workloads on one loaded model. It leaves prefix caching as the options set it. If that
/// is on, cached prompts are skipped, and the times to a first token mean nothing.
class DecodeBench {
 public:
  DecodeBench(const ModelSource& source, const EngineOptions& options, const Progress& progress = {},
              Techniques techniques = {});
  DecodeBench(DecodeBench&&) noexcept;
  DecodeBench& operator=(DecodeBench&&) noexcept;
  DecodeBench(const DecodeBench&) = delete;
  DecodeBench& operator=(const DecodeBench&) = delete;
  ~DecodeBench();

  /// After an `InvalidArgument`, as for a batch that does not fit, it can run another workload.
  DecodeReport run(const DecodeWorkload& workload, const Progress& progress = {});

 private:
  DecodeReport::Batch measure(int batch, const DecodeWorkload& workload);

  /// The fields that are the same in every run's report.
  DecodeReport loaded_;
  std::unique_ptr<ProfiledModel> model_;
  std::unique_ptr<Engine> engine_;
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

/// Times each matrix of a model's first block in the same way.
std::vector<LinearReport> bench_linear(const ModelSource& source, const std::vector<int>& batches,
                                       const EngineOptions& options = {}, const Progress& progress = {},
                                       bool each_path = false);

/// A size that is unset comes from the model, or without a model from the defaults of `AttentionCase`.
struct AttentionWorkload {
  std::optional<int> heads;
  std::optional<int> kv_heads;
  std::optional<int> head_dim;
  /// Each batch is timed at each context. With neither, a standard set of cases is.
  std::vector<int> batches;
  std::vector<int> contexts;
  /// Times causal attention for every token of the context. Otherwise only the last token attends, as in decoding.
  bool prefill = false;

  bool operator==(const AttentionWorkload&) const = default;
};

/// Times one layer's attention on the GPU, from the qkv GEMM on, over a paged cache that never stays in the L2
/// cache. Of the options, the device and dtype apply.
AttentionReport bench_attention(const AttentionWorkload& workload, const EngineOptions& options = {},
                                const Progress& progress = {});

/// Times attention in the same way, with a model's heads and type.
AttentionReport bench_attention(const ModelSource& source, AttentionWorkload workload, EngineOptions options = {},
                                const Progress& progress = {});

}  // namespace halfweight
