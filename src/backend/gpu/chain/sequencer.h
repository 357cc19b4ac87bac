#pragma once

#include <memory>

#include "backend/gpu/chain/chain.h"
#include "backend/gpu/linear/multiplier.h"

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

  /// Whether chains can run this model on the SMs that the stream may use.
  [[nodiscard]] static bool can_chain(const Model& model, cudaStream_t stream);

  /// Without an arena, every kernel is launched by itself.
  Sequencer(const Model& model, const StepShape& shape, const Multiplier& multiplier, std::byte* arena,
            cudaStream_t stream);

  void norm(const NormArguments& args, int tokens, std::uint64_t* stamp);
  void attention(const AttentionArguments& args, std::uint64_t* stamp);
  /// See `Multiplier`. The product has no meaning if `finish` has an output.
  Product multiply(const PackedMatrix& matrix, const Half* x, int tokens, const Finish& finish, std::uint64_t* stamp);
  void flush();
  /// Flushes, and launches every later kernel by itself.
  void end_chains();

 private:
  /// Makes the pending service and this product the chain's next link.
  Product join(const PackedMatrix& matrix, const Half* x, const flat::Work& work, std::uint64_t* stamp);
  /// From the arena. It will be empty when the chain starts.
  template <typename T>
  T* take(std::size_t count);
  void launch_service(const chain::Link& link) const;
  void mark(std::uint64_t* stamp) const;

  Model model_;
  StepShape shape_;
  const Multiplier* multiplier_;
  std::byte* arena_;
  cudaStream_t stream_;
  std::unique_ptr<chain::Arguments> chain_;
  /// Holds the service that precedes the next product.
  chain::Link next_;
  /// Of the first link.
  int mean_tile_ = 0;
  std::size_t taken_ = 0;
};

}  // namespace halfweight::gpu
