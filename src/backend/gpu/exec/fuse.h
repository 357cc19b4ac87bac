#pragma once

#include <memory>
#include <string>

#include "backend/gpu/exec/gemm_runner.h"
#include "backend/gpu/kernels/persistent/persistent.h"

namespace halfweight::gpu {

/// Queues the kernels of one pass in order. Those of a brief step join chains where they can, and are held back until
/// `flush`, which must precede any other use of the stream. Each call takes null, or where to note when its work can
/// begin.
class Sequencer {
 public:
  struct Model {
    HeadShape heads;
    DType dtype = DType::kBFloat16;
    int hidden_size = 0;
  };

  /// For what the links of a chain pass to each other.
  static constexpr std::size_t kArenaBytes = std::size_t{16} << 20U;

  /// Whether this GPU has a persistent kernel for the model.
  [[nodiscard]] static bool has_kernel(const Model& model);
  /// Why that kernel cannot start on the SMs that the stream may use, or nothing if it can.
  [[nodiscard]] static std::string obstacle(const Model& model, cudaStream_t stream);

  /// Without an arena, every kernel is launched by itself.
  Sequencer(const Model& model, const StepShape& shape, const GemmRunner& runner, std::byte* arena,
            cudaStream_t stream);

  void norm(const NormArguments& args, int tokens, std::uint64_t* stamp);
  void attention(const AttentionArguments& args, std::uint64_t* stamp);
  /// See `GemmRunner`. `reader` is what will add up the product's partial sums. If `finish` has an output, that is
  /// nothing, and the product has no meaning.
  PartialSums multiply(const PackedMatrix& matrix, const Half* x, int tokens, const Epilogue& finish,
                       persistent::Prologue reader, std::uint64_t* stamp);
  void flush();
  /// Flushes, and launches every later kernel by itself.
  void end_chains();
  /// Whether it has launched the persistent kernel.
  [[nodiscard]] bool has_chained() const { return has_chained_; }

 private:
  /// Makes the pending service and this product the chain's next link.
  PartialSums join(const PackedMatrix& matrix, const Half* x, const flat::Work& work, persistent::Prologue reader,
                   std::uint64_t* stamp);
  /// Finds the link's sums a place in the arena, and their tag.
  void place_sums(int index, persistent::Prologue reader);
  /// From the arena. It will be empty when the chain starts.
  template <typename T>
  T* take(std::size_t count);
  void launch_service(const persistent::Task& task) const;
  void mark(std::uint64_t* stamp) const;

  Model model_;
  StepShape shape_;
  const GemmRunner* runner_;
  std::byte* arena_;
  cudaStream_t stream_;
  std::unique_ptr<persistent::Arguments> chain_;
  /// Holds the service that precedes the next product.
  persistent::Task next_;
  /// Of the first link.
  int mean_tile_ = 0;
  std::size_t taken_ = 0;
  bool has_chained_ = false;
};

}  // namespace halfweight::gpu
