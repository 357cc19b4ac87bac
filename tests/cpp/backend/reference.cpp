#include "backend/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

namespace halfweight::test {
namespace {

double dot(const double* a, const double* b, std::size_t count) { return std::transform_reduce(a, a + count, b, 0.0); }

void add(const Rows& terms, Rows& sums) {
  for (std::size_t t = 0; t < sums.size(); ++t) std::ranges::transform(sums[t], terms[t], sums[t].begin(), std::plus{});
}

Rows activated(Activation activation, Rows gate_up) {
  for (std::vector<double>& row : gate_up) {
    const std::size_t width = row.size() / inputs_of(activation);
    for (std::size_t i = 0; i < width; ++i) {
      switch (activation) {
        case Activation::kSwiGlu:
        case Activation::kGeGlu:
        case Activation::kClampedSwiGlu:
          row[i] = row[i] / (1 + std::exp(-row[i])) * row[width + i];
          break;
        case Activation::kRelu:
          row[i] = std::max(row[i], 0.0);
          break;
        case Activation::kNone:
          break;
      }
    }
    row.resize(width);
  }
  return gate_up;
}

}  // namespace

Reference::Reference(const Plan& plan, const TensorSource& tensors, Rounding rounding)
    : plan_(plan), rounding_(rounding) {
  for (const PlannedTensor& tensor : tensors_of(plan)) {
    std::vector<double>& values = tensors_[tensor.name];
    if (tensor.shape.size() == 1) {
      for (const float value : tensors.read_vector(tensor.name)) values.push_back(value);
    } else {
      std::vector<Half> halves(tensor.shape[0] * tensor.shape[1]);
      tensors.read_rows(tensor.name, 0, plan.dtype, halves);
      for (const Half half : halves) values.push_back(to_float(half, plan.dtype));
    }
  }
}

Rows Reference::log_probabilities(std::span<const Token> tokens) const {
  Rows residual = run_blocks(embed(tokens));
  Rows rows = normed(plan_.head->norm, residual);
  if (plan_.head->projection) rows = multiply(*plan_.head->projection, rows);
  Rows logits = multiply(plan_.head->matrix, rows);
  for (std::vector<double>& row : logits) {
    const double peak = std::ranges::max(row);
    double sum = 0;
    for (const double logit : row) sum += std::exp(logit - peak);
    for (double& logit : row) logit -= peak + std::log(sum);
  }
  return logits;
}

Rows Reference::run_blocks(Rows residual, Rows* taps) const {
  for (const auto& [attention, mlp] : plan_.blocks) {
    const Rows qkv = multiply(attention.qkv, normed(attention.norm, residual), taps);
    add(multiply(attention.out, attend(attention, qkv), taps), residual);
    const Rows up = multiply(mlp.up, normed(mlp.norm, residual), taps);
    add(multiply(mlp.down, activated(mlp.activation, up), taps), residual);
  }
  return residual;
}

Rows Reference::embed(std::span<const Token> tokens) const {
  const auto row_of = [&](MatrixId id, std::int64_t row) {
    const PlannedMatrix& table = plan_.matrices[id];
    const auto start = tensors_.at(table.parts[0].weight).begin() + ((table.parts[0].first_row + row) * table.columns);
    return std::vector<double>(start, start + table.columns);
  };
  const Embedding& embedding = *plan_.embedding;
  Rows residual;
  Rows positions;
  for (const Token token : tokens) {
    residual.push_back(row_of(embedding.table, token));
    if (embedding.positions) positions.push_back(row_of(*embedding.positions, std::ssize(positions)));
  }
  if (embedding.projection) residual = multiply(*embedding.projection, residual);
  if (embedding.positions) add(positions, residual);
  return residual;
}

Rows Reference::normed(NormId norm, Rows& residual) const {
  Rows rows = residual;
  for (std::vector<double>& row : rows) normalize(plan_.norms[norm], row);
  if (plan_.norms[norm].replaces_residual) residual = rows;
  return rows;
}

double Reference::rounded(double value) const {
  if (rounding_ == Rounding::kNone) return value;
  return to_float(to_half(static_cast<float>(value), plan_.dtype), plan_.dtype);
}

void Reference::normalize(const Norm& norm, std::span<double> row) const {
  if (norm.weight.empty()) return;
  const std::vector<double>& weight = tensors_.at(norm.weight);
  if (!norm.bias.empty()) {
    const double mean = std::reduce(row.begin(), row.end()) / static_cast<double>(row.size());
    for (double& value : row) value -= mean;
  }
  const double mean_square = dot(row.data(), row.data(), row.size()) / static_cast<double>(row.size());
  const double scale = 1 / std::sqrt(mean_square + norm.epsilon);
  for (std::size_t i = 0; i < row.size(); ++i) row[i] *= scale * weight[i];
  if (!norm.bias.empty()) std::ranges::transform(row, tensors_.at(norm.bias), row.begin(), std::plus{});
}

Rows Reference::multiply(MatrixId id, Rows input, Rows* taps) const {
  Rows output(input.size());
  for (std::size_t t = 0; t < input.size(); ++t) {
    std::vector<double>& x = input[t];
    for (double& value : x) value = rounded(value);
    for (std::size_t c = 0; taps != nullptr && c < x.size(); ++c) (*taps)[id][c] += x[c] * x[c];
    for (const MatrixPart& part : plan_.matrices[id].parts) {
      const double* weights = tensors_.at(part.weight).data();
      const double* bias = part.bias.empty() ? nullptr : tensors_.at(part.bias).data();
      for (int r = part.first_row; r < part.first_row + part.rows; ++r) {
        output[t].push_back(dot(weights + (r * x.size()), x.data(), x.size()) + (bias == nullptr ? 0 : bias[r]));
      }
    }
  }
  return output;
}

void Reference::rotate(const Rope& rope, const Norm& norm, std::size_t position, std::span<double> head) const {
  normalize(norm, head);
  const std::size_t pairs = rope.frequencies.size();
  for (std::size_t i = 0; i < pairs; ++i) {
    double& first = head[rope.adjacent ? 2 * i : i];
    double& second = head[rope.adjacent ? (2 * i) + 1 : pairs + i];
    const double angle = static_cast<float>(position) * rope.frequencies[i];
    const double low = first * rope.scale;
    const double high = second * rope.scale;
    first = rounded((low * std::cos(angle)) - (high * std::sin(angle)));
    second = rounded((high * std::cos(angle)) + (low * std::sin(angle)));
  }
}

Rows Reference::attend(const Attention& attention, Rows qkv) const {
  const std::size_t heads = plan_.heads;
  const std::size_t kv_heads = plan_.kv_heads;
  const std::size_t size = plan_.head_dim;
  const std::size_t window = attention.window > 0 ? attention.window : qkv.size();
  for (std::size_t t = 0; t < qkv.size(); ++t) {
    for (double& value : qkv[t]) value = rounded(value);
    for (std::size_t h = 0; h < heads + kv_heads; ++h) {
      rotate(plan_.ropes[attention.rope], plan_.norms[h < heads ? attention.query_norm : attention.key_norm], t,
             std::span(qkv[t]).subspan(h * size, size));
    }
  }

  Rows output(qkv.size(), std::vector<double>(heads * size));
  std::vector<double> scores(qkv.size());
  for (std::size_t t = 0; t < qkv.size(); ++t) {
    const std::size_t first = t + 1 - std::min(t + 1, window);
    for (std::size_t h = 0; h < heads; ++h) {
      const std::size_t key = (heads + (h / (heads / kv_heads))) * size;
      const std::size_t value = key + (kv_heads * size);
      double peak = -std::numeric_limits<double>::infinity();
      for (std::size_t s = first; s <= t; ++s) {
        scores[s] = dot(&qkv[t][h * size], &qkv[s][key], size) / std::sqrt(double{attention.scale_dim});
        peak = std::max(peak, scores[s]);
      }
      double total = 0;
      double* sums = &output[t][h * size];
      for (std::size_t s = first; s <= t; ++s) {
        const double weight = std::exp(scores[s] - peak);
        const double kept = rounded(weight);
        total += weight;
        for (std::size_t c = 0; c < size; ++c) sums[c] += kept * qkv[s][value + c];
      }
      for (std::size_t c = 0; c < size; ++c) sums[c] /= total;
    }
  }
  return output;
}

}  // namespace halfweight::test
