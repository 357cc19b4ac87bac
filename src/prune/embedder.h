#pragma once

#include <span>
#include <vector>

#include "model/model.h"

namespace halfweight {

/// All that comes before a model's first block, on the host. It holds only the rows of the tables that are asked for.
class Embedder {
 public:
  /// For these tokens, at positions below `positions`.
  Embedder(const Model& model, std::span<const Token> tokens, int positions);

  /// Fills a row of the residual stream.
  void embed(Token token, int position, std::span<float> row) const;

 private:
  DType dtype_;
  /// By token.
  std::vector<std::vector<Half>> embeddings_;
  /// [position][channel], or empty.
  std::vector<float> positions_;
  /// The columns of the projection that follows the embedding, one after another, or empty.
  std::vector<float> projection_;
};

}  // namespace halfweight
