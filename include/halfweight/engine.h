#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "halfweight/error.h"
#include "halfweight/options.h"
#include "halfweight/request.h"
#include "halfweight/stats.h"

namespace halfweight {

struct LoadedModel;

/// The device, type and sizes that an engine chose when it loaded its model.
struct EngineInfo {
  Device device = Device::kCpu;
  std::string device_name;
  DType dtype = DType::kBFloat16;
  int vocab_size = 0;
  /// The number of token ids that can be sampled. It is at most `vocab_size`.
  int token_count = 0;
  int max_model_len = 0;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  std::int64_t kv_cache_tokens = 0;
  std::int64_t kv_bytes_per_token = 0;
  /// The size of all weights on the device, as packed.
  std::int64_t weight_bytes = 0;
  /// The size of the weights that every step reads, which leaves out the embedding tables.
  std::int64_t step_weight_bytes = 0;
  /// The size that those weights would have as dense 16-bit matrices.
  std::int64_t dense_step_weight_bytes = 0;
  std::vector<Token> eos_token_ids;
  /// One line for each thing that the user should be told, such as float32 weights running in bfloat16.
  std::vector<std::string> notices;
};

/// Runs one model for many requests at once: token ids in, token ids out. Use it from one thread at a time.
class Engine {
 public:
  /// `token_count`, if not 0, is the number of ids that the tokenizer knows; the ids past it are never sampled.
  explicit Engine(const ModelSource& source, const EngineOptions& options = {}, int token_count = 0,
                  const Progress& progress = {});
  /// For the library's own use.
  explicit Engine(LoadedModel&& model);
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] const EngineInfo& info() const;
  /// Waits for the steps in flight, so that the counts include them.
  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] EngineMetrics metrics() const;

  /// Queues a request, or throws `InvalidArgument`.
  RequestId add(std::vector<Token> prompt, const SamplingParams& params);
  /// Queues all requests or none. Their completions take consecutive ids, and the first id is returned. The completions
  /// of one call form a group, and the scheduler shares the batch fairly between groups.
  RequestId add(std::span<const Request> requests);
  /// Gives a constrained request the mask for its next token: once after `add`, and once after each token. Bit t % 32
  /// of word t / 32 allows token t. The other requests run on while it waits. A mask that allows nothing is refused.
  void allow(RequestId request, std::span<const std::uint32_t> mask);
  /// Drops a request and frees its cache. It produces no further output; an unknown id is ignored.
  void abort(RequestId request);
  /// Whether any request is waiting or running.
  [[nodiscard]] bool busy() const;
  /// Advances the running requests and returns what is new, which may be nothing. A failure of the device throws
  /// `Error`, as does every later call.
  std::vector<Output> step();

  /// Runs the prompts as one batch on an idle engine and returns their whole outputs, in order. If one prompt is
  /// refused, none runs.
  std::vector<Output> generate(const std::vector<std::vector<Token>>& prompts, const SamplingParams& params);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace halfweight
