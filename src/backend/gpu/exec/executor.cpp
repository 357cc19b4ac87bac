#include "backend/gpu/exec/executor.h"

#include <algorithm>
#include <utility>

namespace halfweight::gpu {
namespace {

std::vector<GemmRunner::Use> uses_of(const Plan& plan, const Weights& weights, const StepShape& largest) {
  std::vector<GemmRunner::Use> uses;
  for (MatrixId id = 0; id < plan.matrices.size(); ++id) {
    if (plan.matrices[id].is_table()) continue;
    const MatrixRole role = plan.matrices[id].role;
    uses.push_back({.matrix = &weights.matrices[id].packed,
                    .max_tokens = role == MatrixRole::kHead ? largest.samples : largest.rows,
                    .has_epilogue = has_epilogue(role)});
  }
  return uses;
}

template <typename T>
DeviceBuffer<T> rows_of(int rows, int columns) {
  return DeviceBuffer<T>(static_cast<std::size_t>(rows) * pitch_of(columns));
}

}  // namespace

/// One pass over the plan. No kernel of its own updates the residual: the embedding and the GEMMs that add to it only
/// note their terms in `pending_`, and the next norm adds them on its way.
class Executor::Walk {
 public:
  Walk(const Executor& executor, const Pass& pass)
      : executor_(executor),
        plan_(executor.plan_),
        weights_(executor.weights_),
        pass_(pass),
        sequencer_(model_of(plan_), pass.shape, executor.runner_, executor.arena_.data(), pass.stream) {}

  /// Returns whether it launched the persistent kernel.
  bool run() {
    if (plan_.embedding) embed(*plan_.embedding);
    for (std::size_t layer = 0; layer < plan_.blocks.size(); ++layer) {
      attend(layer, plan_.blocks[layer].attention);
      feed_forward(plan_.blocks[layer].mlp);
    }
    if (!plan_.head) update_residual(rows(), nullptr);
    if (plan_.head && pass_.shape.samples > 0) predict(*plan_.head, pass_.shape.samples);
    sequencer_.flush();
    return sequencer_.has_chained();
  }

 private:
  [[nodiscard]] int rows() const { return pass_.shape.rows; }
  [[nodiscard]] Half* intermediate() const { return executor_.intermediate_.data(); }

  void embed(const Embedding& embedding) {
    const Half* const table = weights_.matrices[embedding.table].table.data();
    pending_.rows = pass_.tables.rows;
    pending_.last_drawn = pass_.last_drawn;
    if (embedding.positions) pending_.positions = weights_.matrices[*embedding.positions].table.data();
    if (!embedding.projection) {
      pending_.embeddings = table;
      return;
    }
    launch_gather({.table = table,
                   .columns = plan_.matrices[embedding.table].columns,
                   .rows = pass_.tables.rows,
                   .last_drawn = pass_.last_drawn,
                   .out = intermediate()},
                  rows(), pass_.stream);
    add_to_residual(*embedding.projection);
  }

  void attend(std::size_t layer, const Attention& attention) {
    const PartialSums qkv = multiply(attention.qkv, normed(attention.norm, attention.qkv, rows()), rows(),
                                     persistent::Prologue::kAttention);
    const Rope& rope = plan_.ropes[attention.rope];
    const AttentionArguments args{.shape = executor_.heads_,
                                  .dtype = plan_.dtype,
                                  .window = attention.window,
                                  .unified_softmax = executor_.unified_softmax_,
                                  .tables = pass_.tables,
                                  .qkv = qkv,
                                  .query_norm = weights_.norms[attention.query_norm].weight.data(),
                                  .key_norm = weights_.norms[attention.key_norm].weight.data(),
                                  .query_epsilon = plan_.norms[attention.query_norm].epsilon,
                                  .key_epsilon = plan_.norms[attention.key_norm].epsilon,
                                  .rope_frequencies = weights_.rope_frequencies[attention.rope].data(),
                                  .rope_pairs = static_cast<int>(rope.frequencies.size()),
                                  .rope_adjacent = rope.adjacent,
                                  .rope_scale = rope.scale,
                                  .cache = cache_of(layer),
                                  .cache_pages = executor_.cache_pages_,
                                  .scale_dim = attention.scale_dim,
                                  .queries = executor_.queries_.data(),
                                  .partials = executor_.attention_partials_.data(),
                                  .fallbacks = executor_.fallbacks_.data(),
                                  .out = intermediate()};
    sequencer_.attention(args, begin(Phase::kAttention, attention.qkv));
    add_to_residual(attention.out);
  }

  void feed_forward(const Mlp& mlp) {
    multiply(mlp.up, normed(mlp.norm, mlp.up, rows()), rows(), persistent::Prologue::kNone, mlp.activation,
             intermediate());
    add_to_residual(mlp.down);
  }

  void predict(const Head& head, int samples) {
    Half* const gathered = executor_.normed_.data();
    if (head.projection) {
      multiply(*head.projection, normed(head.norm, *head.projection, rows()), rows(), persistent::Prologue::kNone,
               Activation::kNone, intermediate());
      sequencer_.flush();
      launch_gather({.table = intermediate(),
                     .columns = plan_.matrices[head.matrix].columns,
                     .samples = pass_.tables.samples,
                     .out = gathered},
                    samples, pass_.stream);
    } else {
      pending_.samples = pass_.tables.samples;
      normed(head.norm, head.matrix, samples);
    }
    sequencer_.end_chains();
    const PartialSums logits = multiply(head.matrix, gathered, samples, persistent::Prologue::kNone);
    launch_sum(logits, samples, executor_.logits_.data(), pass_.stream);
  }

  [[nodiscard]] Half* cache_of(std::size_t layer) const {
    switch (plan_.blocks[layer].attention.cache) {
      case CacheType::kHalf:
        break;
    }
    return executor_.cache_.data() + (layer * executor_.heads_.page_values() * executor_.cache_pages_);
  }

  [[nodiscard]] std::uint64_t* begin(Phase phase, MatrixId matrix) const {
    return pass_.timeline == nullptr ? nullptr : pass_.timeline->begin(phase, matrix);
  }

  /// With an `out`, the GEMM writes its activation there.
  PartialSums multiply(MatrixId id, const Half* x, int tokens, persistent::Prologue reader,
                       Activation activation = Activation::kNone, Half* out = nullptr) {
    const LoadedMatrix& matrix = weights_.matrices[id];
    if (!pass_.taps.empty()) {
      sequencer_.flush();
      pass_.taps[id]->add(GpuTapInput{.values = x, .tokens = tokens, .dtype = plan_.dtype, .stream = pass_.stream});
    }
    const Epilogue epilogue{.bias = matrix.bias.data(), .activation = activation, .out = out};
    PartialSums partials = sequencer_.multiply(matrix.packed, x, tokens, epilogue, reader, begin(Phase::kGemm, id));
    partials.bias = epilogue.bias;
    return partials;
  }

  /// residual += matrix(intermediate).
  void add_to_residual(MatrixId id) {
    pending_.addend = multiply(id, intermediate(), rows(), persistent::Prologue::kNorm);
  }

  void update_residual(int tokens, std::uint64_t* stamp) {
    pending_.residual = executor_.residual_.data();
    pending_.hidden_size = plan_.hidden_size;
    pending_.dtype = plan_.dtype;
    sequencer_.norm(std::exchange(pending_, {}), tokens, stamp);
  }

  /// Returns norm(residual), which is the input of the matrix `reader`.
  const Half* normed(NormId id, MatrixId reader, int tokens) {
    pending_.weight = weights_.norms[id].weight.data();
    pending_.bias = weights_.norms[id].bias.data();
    pending_.epsilon = plan_.norms[id].epsilon;
    pending_.replaces_residual = plan_.norms[id].replaces_residual;
    pending_.out = executor_.normed_.data();
    update_residual(tokens, begin(Phase::kNorm, reader));
    return executor_.normed_.data();
  }

  const Executor& executor_;
  const Plan& plan_;
  const Weights& weights_;
  const Pass& pass_;
  Sequencer sequencer_;
  NormArguments pending_;
};

Executor::Executor(Plan plan, Weights weights, const StepShape& largest, const Tuning& tuning)
    : plan_(std::move(plan)),
      heads_(head_shape(plan_)),
      unified_softmax_(tuning.techniques.unified_softmax),
      weights_(std::move(weights)),
      runner_(uses_of(plan_, weights_, largest), tuning),
      residual_(rows_of<float>(largest.rows, plan_.hidden_size)),
      normed_(rows_of<Half>(std::max(largest.rows, largest.samples),
                            std::max(plan_.hidden_size, plan_.head ? plan_.matrices[plan_.head->matrix].columns : 0))),
      intermediate_(rows_of<Half>(largest.rows, plan_.max_columns())),
      queries_(rows_of<Half>(largest.rows * plan_.heads, plan_.head_dim)),
      attention_partials_(make_mailboxes(heads_.mailbox_floats(largest.decode_items))),
      logits_(rows_of<float>(plan_.head ? largest.samples : 0, plan_.vocab_size)),
      arena_(largest.persistent ? Sequencer::kArenaBytes : 0) {}

Footprint Executor::footprint() const {
  Footprint footprint{.page_bytes = heads_.page_values() * plan_.cache_channel_bytes()};
  for (const LoadedNorm& norm : weights_.norms) footprint.weight_bytes += norm.weight.bytes() + norm.bias.bytes();
  footprint.step_weight_bytes = footprint.weight_bytes;
  for (const LoadedMatrix& matrix : weights_.matrices) {
    footprint.weight_bytes += matrix.bytes();
    footprint.step_weight_bytes += footprint.matrix_bytes.emplace_back(matrix.table.size() == 0 ? matrix.bytes() : 0);
  }
  return footprint;
}

void Executor::allocate_cache(int pages) {
  cache_pages_ = pages;
  cache_ = DeviceBuffer<Half>(heads_.page_values() * pages * plan_.blocks.size());
}

bool Executor::enqueue(const Pass& pass) const { return Walk(*this, pass).run(); }

int widest_window(const Plan& plan) {
  int widest = 0;
  for (const Block& block : plan.blocks) {
    if (block.attention.window == 0) return 0;
    widest = std::max(widest, block.attention.window);
  }
  return widest;
}

}  // namespace halfweight::gpu
