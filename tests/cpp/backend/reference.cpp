#include "backend/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <utility>

#include "format/fp8_activations.h"
#include "format/fp8_cache.h"
#include "model/quantization_of.h"

namespace halfweight::test {
namespace {

double dot(const double* a, const double* b, std::size_t count) { return std::transform_reduce(a, a + count, b, 0.0); }

void add(const Rows& terms, Rows& sums) {
  for (std::size_t t = 0; t < sums.size(); ++t) std::ranges::transform(sums[t], terms[t], sums[t].begin(), std::plus{});
}

double capped(double value, double cap) { return cap == 0 ? value : cap * std::tanh(value / cap); }

// The formulas are the published ones, and not the forms that the back ends use.
double activated(Activation activation, double gate, double up) {
  switch (activation) {
    case Activation::kSwiGlu:
      return gate / (1 + std::exp(-gate)) * up;
    case Activation::kGeGlu:
      return gate / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + (0.044715 * std::pow(gate, 3))))) * up;
    case Activation::kClampedSwiGlu:
      gate = std::min(gate, 7.0);
      return gate / (1 + std::exp(-1.702 * gate)) * (std::clamp(up, -7.0, 7.0) + 1);
    case Activation::kRelu:
      return std::max(up, 0.0);
    case Activation::kNone:
      break;
  }
  return up;
}

std::vector<double> activated(Activation activation, std::vector<double> row) {
  const std::size_t width = row.size() / inputs_of(activation);
  for (std::size_t i = 0; i < width; ++i) row[i] = activated(activation, row[i], row[row.size() - width + i]);
  row.resize(width);
  return row;
}

}  // namespace

Reference::Reference(const Plan& plan, const TensorSource& tensors, Rounding rounding)
    : plan_(plan), rounding_(rounding) {
  for (const PlannedMatrix& planned : plan.matrices) matrices_.push_back(load(planned, tensors));
  for (const PlannedTensor& tensor : tensors_of(plan)) {
    if (tensor.shape.size() == 1) vectors_[tensor.name] = tensors.read_vector(tensor.name);
  }
}

Reference::Matrix Reference::load(const PlannedMatrix& planned, const TensorSource& tensors) const {
  std::vector<Half> halves(planned.weights());
  planned.read_rows(tensors, 0, plan_.dtype, halves);
  Matrix matrix{.weights = std::vector<double>(halves.size()), .bias = planned.read_bias(tensors)};
  std::ranges::transform(halves, matrix.weights.begin(), [&](Half half) { return to_float(half, plan_.dtype); });
  if (!planned.fp8_activations) return matrix;

  const std::optional<Quantization> quantization = quantization_of(planned);
  const bool keeps_levels = format::keeps_fp8_levels(quantization);
  matrix.fp8_from = format::least_fp8_tokens(quantization);
  matrix.fp8_weights = matrix.weights;
  for (std::size_t start = 0; !keeps_levels && start < halves.size(); start += planned.columns) {
    format::round_to_fp8(std::span(matrix.fp8_weights).subspan(start, planned.columns));
  }
  return matrix;
}

Rows Reference::log_probabilities(std::span<const Token> tokens) const {
  Circumstances circumstances;
  return log_probabilities(tokens, circumstances);
}

Rows Reference::log_probabilities(std::span<const Token> tokens, Circumstances& circumstances) const {
  const Head& head = *plan_.head;
  const Pass pass{circumstances};
  Rows residual = run_blocks(embed(tokens), pass);
  Rows rows = normed(head.norm, residual);
  if (head.projection) rows = multiply(*head.projection, rows, pass);
  Rows logits = multiply(head.matrix, rows, pass);
  for (std::vector<double>& row : logits) {
    for (double& logit : row) logit = capped(logit, head.logit_cap);
    const double peak = std::ranges::max(row);
    double sum = 0;
    for (const double logit : row) sum += std::exp(logit - peak);
    for (double& logit : row) logit -= peak + std::log(sum);
  }
  return logits;
}

Rows Reference::run_blocks(Rows residual, Rows* taps) const {
  Circumstances circumstances;
  return run_blocks(std::move(residual), Pass{circumstances, taps});
}

Rows Reference::run_blocks(Rows residual, const Pass& pass) const {
  for (const auto& [attention, mlp] : plan_.blocks) {
    const Rows qkv = multiply(attention.qkv, normed(attention.norm, residual), pass);
    add_branch(multiply(attention.out, attend(attention, qkv), pass), attention.branch_norm, residual);
    Rows rows = normed(mlp.norm, residual);
    for (std::size_t t = 0; t < rows.size(); ++t) rows[t] = feed_forward(mlp, t, rows[t], pass);
    add_branch(std::move(rows), mlp.branch_norm, residual);
  }
  return residual;
}

void Reference::add_branch(Rows branch, std::optional<NormId> norm, Rows& residual) const {
  for (std::size_t t = 0; norm && t < branch.size(); ++t) normalize(plan_.norms[*norm], branch[t]);
  add(branch, residual);
}

std::vector<double> Reference::feed_forward(const Mlp& mlp, std::size_t position, const std::vector<double>& x,
                                            const Pass& pass) const {
  const auto through = [&](int expert) {
    return multiply(mlp.down, expert, position, activated(mlp.activation, multiply(mlp.up, expert, position, x, pass)),
                    pass);
  };
  if (!mlp.router) return through(0);

  const Router& router = *mlp.router;
  Route& route = pass.circumstances.routes[{position, router.matrix}];
  route.logits = multiply(router.matrix, 0, position, x, pass);
  if (route.order.empty()) {
    route.order.resize(router.experts);
    std::iota(route.order.begin(), route.order.end(), 0);
    std::ranges::stable_sort(route.order, std::greater{}, [&](int expert) { return route.logits[expert]; });
  }
  const auto share = [&](int rank) { return std::exp(route.logits[route.order[rank]] - route.logits[route.order[0]]); };
  const int in_softmax = router.weighting == ExpertWeighting::kSoftmaxOfAll ? router.experts : router.chosen;
  double total = 0;
  for (int rank = 0; rank < in_softmax; ++rank) total += share(rank);
  std::vector<double> sum(x.size());
  for (int rank = 0; rank < router.chosen; ++rank) {
    const std::vector<double> output = through(route.order[rank]);
    for (std::size_t c = 0; c < sum.size(); ++c) sum[c] += share(rank) / total * rounded(output[c]);
  }
  return sum;
}

Rows Reference::embed(std::span<const Token> tokens) const {
  const auto row_of = [&](MatrixId id, std::int64_t row) {
    const int columns = plan_.matrices[id].columns;
    const auto start = matrices_[id].weights.begin() + (row * columns);
    return std::vector<double>(start, start + columns);
  };
  const Embedding& embedding = *plan_.embedding;
  Rows residual;
  Rows positions;
  for (const Token token : tokens) {
    for (double& value : residual.emplace_back(row_of(embedding.table, token))) value *= embedding.scale;
    if (embedding.positions) positions.push_back(row_of(*embedding.positions, std::ssize(positions)));
  }
  Circumstances circumstances;
  if (embedding.projection) residual = multiply(*embedding.projection, residual, {circumstances});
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
  const std::vector<float>& weight = vectors_.at(norm.weight);
  if (!norm.bias.empty()) {
    const double mean = std::reduce(row.begin(), row.end()) / static_cast<double>(row.size());
    for (double& value : row) value -= mean;
  }
  const double mean_square = dot(row.data(), row.data(), row.size()) / static_cast<double>(row.size());
  const double scale = 1 / std::sqrt(mean_square + norm.epsilon);
  for (std::size_t i = 0; i < row.size(); ++i)
    row[i] *= scale * (double{weight[i]} + norm.weight_offset) * norm.weight_scale;
  if (!norm.bias.empty()) std::ranges::transform(row, vectors_.at(norm.bias), row.begin(), std::plus{});
}

std::vector<double> Reference::multiply(MatrixId id, int expert, std::size_t position, std::vector<double> x,
                                        const Pass& pass) const {
  const Matrix& matrix = matrices_[id];
  for (double& value : x) value = rounded(value);
  for (std::size_t c = 0; pass.taps != nullptr && c < x.size(); ++c) (*pass.taps)[id][c] += x[c] * x[c];
  const std::vector<int>& step_tokens = pass.circumstances.step_tokens;
  const bool in_fp8 = !matrix.fp8_weights.empty() && !step_tokens.empty() && step_tokens[position] >= matrix.fp8_from;
  if (in_fp8) format::round_to_fp8(std::span(x));

  const std::vector<double>& weights = in_fp8 ? matrix.fp8_weights : matrix.weights;
  std::vector<double> output(plan_.matrices[id].expert_rows());
  for (std::size_t row = expert * output.size(); double& sum : output) {
    sum = dot(&weights[row * x.size()], x.data(), x.size()) + (matrix.bias.empty() ? 0 : matrix.bias[row]);
    ++row;
  }
  return output;
}

Rows Reference::multiply(MatrixId id, Rows input, const Pass& pass) const {
  for (std::size_t t = 0; t < input.size(); ++t) input[t] = multiply(id, 0, t, std::move(input[t]), pass);
  return input;
}

void Reference::rotate(const Rope& rope, std::size_t position, std::span<double> head) {
  const std::size_t pairs = rope.frequencies.size();
  for (std::size_t i = 0; i < pairs; ++i) {
    double& first = head[rope.adjacent ? 2 * i : i];
    double& second = head[rope.adjacent ? (2 * i) + 1 : pairs + i];
    const double angle = static_cast<float>(position) * rope.frequencies[i];
    const double low = first * rope.scale;
    const double high = second * rope.scale;
    first = (low * std::cos(angle)) - (high * std::sin(angle));
    second = (high * std::cos(angle)) + (low * std::sin(angle));
  }
}

void Reference::prepare_heads(const Attention& attention, std::size_t position, std::span<double> qkv) const {
  const std::size_t size = plan_.head_dim;
  const std::span queries = qkv.first(plan_.heads * size);
  const std::span keys = qkv.subspan(queries.size(), plan_.kv_heads * size);
  for (double& value : qkv) value = rounded(value);
  for (const auto& [norm, heads] : {std::pair{attention.query_norm, queries}, std::pair{attention.key_norm, keys}}) {
    const std::size_t width = attention.norms_span_heads ? heads.size() : size;
    for (std::size_t c = 0; c < heads.size(); c += width) normalize(plan_.norms[norm], heads.subspan(c, width));
    for (std::size_t c = 0; c < heads.size(); c += size)
      rotate(plan_.ropes[attention.rope], position, heads.subspan(c, size));
  }
  const std::size_t periods = position / attention.query_growth_period;
  for (double& value : queries) value *= 1 + (attention.query_growth * std::log1p(periods));
  for (double& value : qkv) value = rounded(value);
  if (attention.cache == CacheType::kFp8) round_cached(attention, qkv);
}

void Reference::round_cached(const Attention& attention, std::span<double> qkv) const {
  const std::size_t size = plan_.head_dim;
  const std::size_t first_key = plan_.heads * size;
  const std::vector<float>& bias = matrices_[attention.qkv].bias;
  const Rope& rope = plan_.ropes[attention.rope];
  if (!bias.empty() && format::offsets_keys(!plan_.norms[attention.key_norm].weight.empty(), attention.score_cap != 0,
                                            !attention.sinks.empty())) {
    const std::size_t pairs = rope.frequencies.size();
    for (std::size_t i = first_key; i < first_key + (plan_.kv_heads * size); ++i) {
      const std::size_t c = i % size;
      const float frequency = c < 2 * pairs ? rope.frequencies[rope.adjacent ? c / 2 : c % pairs] : 0;
      qkv[i] -= format::key_offset(bias[i], frequency, rope.scale);
    }
  }
  for (auto head = qkv.begin() + first_key; head != qkv.end(); head += size) {
    std::vector<float> vector(head, head + size);
    format::round_for_cache(vector);
    std::ranges::copy(vector, head);
  }
}

Rows Reference::attend(const Attention& attention, Rows qkv) const {
  const std::size_t heads = plan_.heads;
  const std::size_t kv_heads = plan_.kv_heads;
  const std::size_t size = plan_.head_dim;
  const std::size_t window = attention.window > 0 ? attention.window : qkv.size();
  for (std::size_t t = 0; t < qkv.size(); ++t) prepare_heads(attention, t, qkv[t]);

  Rows output(qkv.size(), std::vector<double>(heads * size));
  std::vector<double> scores(qkv.size());
  for (std::size_t t = 0; t < qkv.size(); ++t) {
    const std::size_t first = t + 1 - std::min(t + 1, window);
    for (std::size_t h = 0; h < heads; ++h) {
      const std::size_t key = (heads + (h / (heads / kv_heads))) * size;
      const std::size_t value = key + (kv_heads * size);
      const double sink =
          attention.sinks.empty() ? -std::numeric_limits<double>::infinity() : vectors_.at(attention.sinks)[h];
      double peak = sink;
      for (std::size_t s = first; s <= t; ++s) {
        scores[s] = capped(dot(&qkv[t][h * size], &qkv[s][key], size) / std::sqrt(double{attention.scale_dim}),
                           attention.score_cap);
        peak = std::max(peak, scores[s]);
      }
      double total = std::exp(sink - peak);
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
