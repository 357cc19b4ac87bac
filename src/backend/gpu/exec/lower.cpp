#include "backend/gpu/exec/lower.h"

#include <algorithm>
#include <utility>

namespace halfweight::gpu {
namespace {

/// Whether a GEMM of this many tokens multiplies the matrix in FP8.
bool takes_fp8(const LoadedMatrix& matrix, int tokens) { return matrix.fp8 && tokens >= matrix.fp8->least_tokens; }

/// The matrices of the blocks that multiply all of a step's tokens, in the order of their GEMMs.
std::vector<MatrixId> block_matrices(const Plan& plan) {
  std::vector<MatrixId> ids;
  for (const Block& block : plan.blocks) {
    ids.insert(ids.end(), {block.attention.qkv, block.attention.out});
    if (!block.mlp.router) ids.insert(ids.end(), {block.mlp.up, block.mlp.down});
  }
  return ids;
}

/// No kernel is launched just to update the residual: the embedding and the GEMMs that add to it only note their terms
/// in `pending_`, and the next norm adds them on its way.
class Lowering {
 public:
  Lowering(const Plan& plan, const Weights& weights, const GemmPlanner& gemms, const Workspace& workspace,
           const Pass& pass, const EmitLaunch& emit)
      : plan_(plan), weights_(weights), gemms_(gemms), workspace_(workspace), pass_(pass), emit_(emit) {}

  void run() && {
    if (plan_.embedding) embed(*plan_.embedding);
    for (std::size_t layer = 0; layer < plan_.blocks.size(); ++layer) {
      attend(plan_.blocks[layer].attention, layer);
      feed_forward(plan_.blocks[layer].mlp);
    }
    if (!plan_.head) update_residual(rows(), nullptr);
    if (plan_.head && pass_.shape.samples > 0) predict(*plan_.head, pass_.shape.samples);
  }

 private:
  [[nodiscard]] int rows() const { return pass_.shape.rows; }

  void embed(const Embedding& embedding) {
    const Half* const table = weights_.matrices[embedding.table].table.data();
    pending_.rows = pass_.tables.rows;
    pending_.last_drawn = pass_.last_drawn;
    if (embedding.positions) pending_.positions = weights_.matrices[*embedding.positions].table.data();
    if (!embedding.projection) {
      pending_.embeddings = table;
      pending_.embedding_scale = embedding.scale;
      return;
    }
    const GatherArguments args{.table = table,
                               .columns = plan_.matrices[embedding.table].columns,
                               .rows = pass_.tables.rows,
                               .last_drawn = pass_.last_drawn,
                               .out = workspace_.intermediate};
    emit_({GatherLaunch{args, rows()}});
    add_to_residual(*embedding.projection);
  }

  void attend(const Attention& attention, std::size_t layer) {
    normalize(attention.norm, attention.qkv, rows());
    const PartialSums qkv = multiply(attention.qkv, workspace_.normed, rows());
    const Rope& rope = plan_.ropes[attention.rope];
    const CacheGroups::Place& place = workspace_.cache_places[layer];
    StepTables tables = pass_.tables;
    tables.page_table = place.group;
    const AttentionArguments args{.shape = head_shape(plan_),
                                  .dtype = plan_.dtype,
                                  .cache_type = attention.cache,
                                  .unified_softmax = workspace_.unified_softmax,
                                  .norms_span_heads = attention.norms_span_heads,
                                  .window = attention.window,
                                  .tables = tables,
                                  .qkv = qkv,
                                  .query_norm = weights_.norms[attention.query_norm].weight.data(),
                                  .key_norm = weights_.norms[attention.key_norm].weight.data(),
                                  .query_epsilon = plan_.norms[attention.query_norm].epsilon,
                                  .key_epsilon = plan_.norms[attention.key_norm].epsilon,
                                  .rope_frequencies = weights_.rope_frequencies[attention.rope].data(),
                                  .rope_pairs = static_cast<int>(rope.frequencies.size()),
                                  .rope_adjacent = rope.adjacent,
                                  .rope_scale = rope.scale,
                                  .cache = cache_of(place),
                                  .cache_pages = workspace_.cache_pages,
                                  .scale_dim = attention.scale_dim,
                                  .score_cap = attention.score_cap,
                                  .query_growth = attention.query_growth,
                                  .query_growth_period = attention.query_growth_period,
                                  .sinks = attention.sinks.empty() ? nullptr : weights_.sinks[layer].data(),
                                  .queries = workspace_.queries,
                                  .scratch = workspace_.attention_scratch,
                                  .mailboxes = workspace_.attention_mailboxes,
                                  .fallbacks = workspace_.fallbacks,
                                  .out = workspace_.intermediate};
    emit_({AttentionLaunch{args, pass_.shape}, stamp(Phase::kAttention, attention.qkv)});
    add_to_residual(attention.out);
    normalize_branch(attention.branch_norm);
  }

  void mix(const Mlp& mlp, const Router& router) {
    const auto loaded = [&](MatrixId id) { return &weights_.matrices[id]; };
    MixtureLaunches launches = lower_mixture(
        {router, mlp.activation, plan_.hidden_size, loaded(router.matrix), loaded(mlp.up), loaded(mlp.down)},
        {workspace_.normed, rows(), pass_.tables.rows, !pass_.taps.empty()}, workspace_.experts);
    if (launches.route_takes_norm) {
      prepare_norm(mlp.norm);
      launches.route.norm = take_pending();
    } else {
      normalize(mlp.norm, router.matrix, rows());
      launches.route.args.logits = multiply(router.matrix, workspace_.normed, rows());
    }
    emit_({launches.route, stamp(Phase::kNorm, mlp.up)});
    multiply_experts(mlp.up, launches.up);
    multiply_experts(mlp.down, launches.down);
    if (launches.combine) emit_({*launches.combine});
    pending_.addend = launches.result;
    normalize_branch(mlp.branch_norm);
  }

  void multiply_experts(MatrixId id, const GroupedGemm& gemm) {
    if (!pass_.taps.empty()) {
      const GpuTapInput input{.values = gemm.problem.x,
                              .tokens = gemm.problem.shape.choices(),
                              .dtype = plan_.dtype,
                              .first_rows = gemm.problem.routing.first_rows};
      emit_({TapLaunch{pass_.taps[id], input}});
    }
    emit_({gemm, stamp(Phase::kGemm, id)});
  }

  void feed_forward(const Mlp& mlp) {
    if (mlp.router) return mix(mlp, *mlp.router);
    normalize(mlp.norm, mlp.up, rows());
    multiply(mlp.up, workspace_.normed, rows(), mlp.activation, workspace_.intermediate);
    add_to_residual(mlp.down);
    normalize_branch(mlp.branch_norm);
  }

  void predict(const Head& head, int samples) {
    if (head.projection) {
      normalize(head.norm, *head.projection, rows());
      multiply(*head.projection, workspace_.normed, rows(), Activation::kNone, workspace_.intermediate);
      const GatherArguments args{.table = workspace_.intermediate,
                                 .columns = plan_.matrices[head.matrix].columns,
                                 .samples = pass_.tables.samples,
                                 .out = workspace_.normed};
      emit_({GatherLaunch{args, samples}});
    } else {
      pending_.samples = pass_.tables.samples;
      normalize(head.norm, head.matrix, samples);
    }
    const PartialSums logits = multiply(head.matrix, workspace_.normed, samples);
    emit_({SumLaunch{logits, samples, workspace_.logits, head.logit_cap}});
  }

  [[nodiscard]] std::byte* cache_of(const CacheGroups::Place& place) const {
    return workspace_.cache + (cache_layout(plan_).page_bytes() * workspace_.cache_pages * place.layer);
  }

  [[nodiscard]] std::uint64_t* stamp(Phase phase, MatrixId matrix) const {
    return pass_.timeline == nullptr ? nullptr : pass_.timeline->begin(phase, matrix);
  }

  /// With an `out`, the GEMM has an epilogue that writes there, and the partial sums that are returned are not to be
  /// used.
  PartialSums multiply(MatrixId id, const Half* x, int tokens, Activation activation = Activation::kNone,
                       Half* out = nullptr) {
    const LoadedMatrix& matrix = weights_.matrices[id];
    if (!pass_.taps.empty()) emit_({TapLaunch{pass_.taps[id], {x, tokens, plan_.dtype}}});
    const Epilogue epilogue{.bias = matrix.bias.data(), .activation = activation, .out = out};
    if (takes_fp8(matrix, tokens)) {
      const Half* const input = std::exchange(is_input_rounded_, false) ? nullptr : x;
      Fp8Gemm gemm = workspace_.fp8->plan(matrix.packed, *matrix.fp8, input, tokens, epilogue);
      if (gemm.slab.matrix != nullptr) gemm.next = next_rounded(id);
      emit_({gemm, stamp(Phase::kGemm, id)});
      return sums_of(gemm.problem);
    }
    Gemm gemm{&matrix.packed, x, tokens, gemms_.schedule(matrix.packed.shape(), tokens), epilogue};
    if (gemm.schedule.splits == 0) gemm.next = next_expanded(id);
    emit_({gemm, stamp(Phase::kGemm, id)});
    return sums_of(gemm, workspace_.partials);
  }

  /// The `block_matrices` after this one. There are none if it is not among them.
  [[nodiscard]] std::span<const MatrixId> after(MatrixId id) const {
    const auto own = std::ranges::find(order_, id);
    return {own == order_.end() ? own : own + 1, order_.end()};
  }

  [[nodiscard]] const PackedMatrix* next_expanded(MatrixId id) const {
    for (const MatrixId later : after(id)) {
      const LoadedMatrix& matrix = weights_.matrices[later];
      if (!takes_fp8(matrix, rows()) && gemms_.expands(matrix.packed.shape(), rows())) return &matrix.packed;
    }
    return nullptr;
  }

  [[nodiscard]] Slab next_rounded(MatrixId id) const {
    for (const MatrixId later : after(id)) {
      const LoadedMatrix& matrix = weights_.matrices[later];
      const Slab slab = takes_fp8(matrix, rows()) ? matrix.fp8->slab(matrix.packed) : Slab{};
      if (slab.matrix != nullptr) return slab;
    }
    return {};
  }

  /// residual += matrix(intermediate).
  void add_to_residual(MatrixId id) { pending_.addend = multiply(id, workspace_.intermediate, rows()); }

  /// Has what was last added to the residual go through the norm first, if there is one.
  void normalize_branch(std::optional<NormId> id) {
    if (!id) return;
    pending_.addend_weight = weights_.norms[*id].weight.data();
    pending_.addend_epsilon = plan_.norms[*id].epsilon;
  }

  NormArguments take_pending() {
    if (pending_.addend_weight != nullptr && pending_.bias != nullptr) {
      throw Error("the GPU cannot run a LayerNorm that follows the norm of a branch; use --device cpu");
    }
    pending_.residual = workspace_.residual;
    pending_.hidden_size = plan_.hidden_size;
    pending_.dtype = plan_.dtype;
    return std::exchange(pending_, {});
  }

  void update_residual(int tokens, std::uint64_t* stamp) {
    emit_({NormLaunch{take_pending(), tokens, is_input_rounded_}, stamp});
  }

  void prepare_norm(NormId id) {
    pending_.weight = weights_.norms[id].weight.data();
    pending_.bias = weights_.norms[id].bias.data();
    pending_.epsilon = plan_.norms[id].epsilon;
    pending_.replaces_residual = plan_.norms[id].replaces_residual;
    pending_.out = workspace_.normed;
  }

  /// normed = norm(residual), which is the input of the matrix `reader`.
  void normalize(NormId id, MatrixId reader, int tokens) {
    prepare_norm(id);
    const LoadedMatrix& matrix = weights_.matrices[reader];
    is_input_rounded_ = takes_fp8(matrix, tokens) && matrix.packed.column_order.size() == 0;
    update_residual(tokens, stamp(Phase::kNorm, reader));
  }

  const Plan& plan_;
  const Weights& weights_;
  const GemmPlanner& gemms_;
  const Workspace& workspace_;
  const Pass& pass_;
  const EmitLaunch& emit_;
  std::vector<MatrixId> order_ = block_matrices(plan_);
  NormArguments pending_;
  /// Whether the last norm rounds its output for the FP8 GEMM that comes next.
  bool is_input_rounded_ = false;
};

}  // namespace

CacheLayout cache_layout(const Plan& plan) {
  return head_shape(plan).cache_layout(plan.blocks.empty() ? CacheType::kHalf : plan.blocks.front().attention.cache);
}

std::vector<GemmUse> gemm_uses(const Plan& plan, const Weights& weights, const StepShape& largest) {
  std::vector<GemmUse> uses;
  for (MatrixId id = 0; id < plan.matrices.size(); ++id) {
    if (plan.matrices[id].is_table() || plan.matrices[id].holds_experts()) continue;
    const MatrixRole role = plan.matrices[id].role;
    const std::optional<Fp8Matrix>& fp8 = weights.matrices[id].fp8;
    const int rows = fp8 ? std::min(largest.rows, fp8->least_tokens - 1) : largest.rows;
    uses.push_back({.matrix = weights.matrices[id].packed.shape(),
                    .max_tokens = role == MatrixRole::kHead ? largest.samples : rows,
                    .has_epilogue = has_epilogue(role),
                    .has_column_order = weights.matrices[id].packed.column_order.size() > 0,
                    .may_round_sums = plan.matrices[id].is_compressible(),
                    .may_expand_ahead = plan.matrices[id].is_compressible()});
  }
  return uses;
}

void lower(const Plan& plan, const Weights& weights, const GemmPlanner& gemms, const Workspace& workspace,
           const Pass& pass, const EmitLaunch& emit) {
  Lowering(plan, weights, gemms, workspace, pass, emit).run();
}

}  // namespace halfweight::gpu
