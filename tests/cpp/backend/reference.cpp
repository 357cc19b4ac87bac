#include "backend/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "model/decoder.h"

namespace halfweight::test {
namespace {

double dot(const double* a, const double* b, std::size_t count) { return std::transform_reduce(a, a + count, b, 0.0); }

void add(const Rows& terms, Rows& sums) {
  for (std::size_t t = 0; t < sums.size(); ++t) std::ranges::transform(sums[t], terms[t], sums[t].begin(), std::plus{});
}

Rows activated(Activation activation, Rows gate_up) {
  for (std::vector<double>& row : gate_up) {
    if (activation == Activation::kRelu) {
      for (double& value : row) value = std::max(value, 0.0);
    }
    if (activation != Activation::kSwiGlu) continue;
    const std::size_t width = row.size() / 2;
    for (std::size_t i = 0; i < width; ++i) row[i] = row[i] / (1 + std::exp(-row[i])) * row[width + i];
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
  Rows logits = run(tokens, {}, nullptr);
  for (std::vector<double>& row : logits) {
    const double peak = std::ranges::max(row);
    double sum = 0;
    for (const double logit : row) sum += std::exp(logit - peak);
    for (double& logit : row) logit -= peak + std::log(sum);
  }
  return logits;
}

Rows Reference::run_block(Rows stream, Rows& taps) const { return run({}, std::move(stream), &taps); }

Rows Reference::run(std::span<const Token> tokens, Rows stream, Rows* taps) const {
  Rows branch;
  for (std::size_t i = 0; i < plan_.operations.size(); ++i) {
    const Operation& operation = plan_.operations[i];
    const Linear& linear = matrix_of(operation);
    std::vector<double>* tap = taps == nullptr ? nullptr : &(*taps)[i];
    if (const auto* embedding = std::get_if<Embed>(&operation)) {
      embed(*embedding, tokens, stream, branch);
    } else if (const auto* attention = std::get_if<Attend>(&operation)) {
      branch = attend(*attention, multiply(linear, normed(attention->norm, stream), tap));
    } else if (const auto* gate = std::get_if<Gate>(&operation)) {
      branch = activated(gate->activation, multiply(linear, normed(gate->norm, stream), tap));
    } else if (const auto* head = std::get_if<Head>(&operation)) {
      return multiply(linear, head->from_branch ? branch : normed(head->norm, stream), tap);
    } else {
      add(multiply(linear, branch, tap), stream);
    }
  }
  return stream;
}

void Reference::embed(const Embed& embed, std::span<const Token> tokens, Rows& stream, Rows& branch) const {
  const auto row_of = [&](const Linear& table, std::int64_t row) {
    if (table.parts.empty()) return std::vector<double>(plan_.hidden_size);
    const auto start = tensors_.at(table.parts[0].weight).begin() + ((table.parts[0].first_row + row) * table.columns);
    return std::vector<double>(start, start + table.columns);
  };
  for (const Token token : tokens) {
    stream.push_back(row_of(embed.positions, std::ssize(stream)));
    branch.push_back(row_of(embed.table, token));
  }
  if (!embed.to_branch) add(branch, stream);
}

Rows Reference::normed(const Norm& norm, Rows& stream) const {
  Rows rows = stream;
  for (std::vector<double>& row : rows) normalize(norm, row);
  if (norm.replaces_stream) stream = rows;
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

Rows Reference::multiply(const Linear& linear, Rows input, std::vector<double>* tap) const {
  Rows output(input.size());
  for (std::size_t t = 0; t < input.size(); ++t) {
    std::vector<double>& x = input[t];
    for (double& value : x) value = rounded(value);
    for (std::size_t c = 0; tap != nullptr && c < x.size(); ++c) (*tap)[c] += x[c] * x[c];
    for (const LinearPart& part : linear.parts) {
      const double* weights = tensors_.at(part.weight).data();
      const double* bias = part.bias.empty() ? nullptr : tensors_.at(part.bias).data();
      for (int r = part.first_row; r < part.first_row + part.rows; ++r) {
        output[t].push_back(dot(weights + (r * x.size()), x.data(), x.size()) + (bias == nullptr ? 0 : bias[r]));
      }
    }
  }
  return output;
}

void Reference::turn(const Norm& norm, std::size_t position, std::span<double> head) const {
  normalize(norm, head);
  const std::size_t pairs = plan_.rope.frequencies.size();
  for (std::size_t i = 0; i < pairs; ++i) {
    double& first = head[plan_.rope.adjacent ? 2 * i : i];
    double& second = head[plan_.rope.adjacent ? (2 * i) + 1 : pairs + i];
    const double angle = static_cast<float>(position) * plan_.rope.frequencies[i];
    const double low = first * plan_.rope.scale;
    const double high = second * plan_.rope.scale;
    first = rounded((low * std::cos(angle)) - (high * std::sin(angle)));
    second = rounded((high * std::cos(angle)) + (low * std::sin(angle)));
  }
}

Rows Reference::attend(const Attend& attend, Rows qkv) const {
  const std::size_t heads = plan_.heads;
  const std::size_t kv_heads = plan_.kv_heads;
  const std::size_t size = plan_.head_dim;
  const std::size_t window = attend.window > 0 ? attend.window : qkv.size();
  for (std::size_t t = 0; t < qkv.size(); ++t) {
    for (double& value : qkv[t]) value = rounded(value);
    for (std::size_t h = 0; h < heads + kv_heads; ++h) {
      turn(h < heads ? attend.query_norm : attend.key_norm, t, std::span(qkv[t]).subspan(h * size, size));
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
        scores[s] = dot(&qkv[t][h * size], &qkv[s][key], size) / std::sqrt(static_cast<double>(size));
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
