// Executes plans on the CPU, for serving and for calibration: one operation after the other, each on all threads.
#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "backend/cpu/cpu.h"
#include "backend/cpu/experts.h"
#include "backend/cpu/multiplier.h"
#include "backend/cpu/paged_attention.h"
#include "backend/cpu/processor.h"
#include "backend/cpu/tasks.h"
#include "backend/cpu/weights.h"
#include "base/clock.h"
#include "sampling/sampler.h"

namespace halfweight::cpu {
namespace {

/// What one run of a plan works on.
struct Pass {
  const Step* step = nullptr;
  /// The step's tokens, with no `kLastDrawn` among them.
  std::span<const Token> tokens;
  /// See `CalibrationRunner::run`.
  std::span<Tap* const> taps;
  /// Where the times of the phases go, or null if the step is not profiled.
  std::vector<PhaseMark>* marks = nullptr;

  void mark(Phase phase, MatrixId matrix) const {
    if (marks != nullptr)
      marks->push_back({phase, matrix, std::chrono::nanoseconds(Clock::now().time_since_epoch()).count()});
  }
};

/// Owns a plan's weights, activations and cache.
class Interpreter {
 public:
  Interpreter(const Plan& plan, const TensorSource& tensors, const BackendOptions& options, const Progress& progress)
      : plan_(plan),
        hidden_(plan.hidden_size),
        kernels_(*find_kernels(chosen_instruction_set())),
        attention_(kernels_, plan_, options),
        weights_(load_weights(plan, tensors, options.max_tokens, progress)),
        multiplier_(kernels_, std::max(options.max_tokens, options.max_samples), plan.max_columns()) {
    const std::int64_t rows = std::max(options.max_tokens, options.max_samples);
    int widest_output = plan.hidden_size;
    for (const PlannedMatrix& matrix : plan.matrices)
      widest_output = std::max(widest_output, matrix.in_block && !matrix.holds_experts() ? matrix.rows() : 0);
    residual_ = scratch(options.max_tokens * hidden_);
    projected_ = scratch(rows * widest_output);
    intermediate_ = scratch(rows * plan.max_columns());
    logits_ = scratch(plan.head ? std::int64_t{options.max_samples} * plan.vocab_size : 0);
    scratch_bytes_ += 2 * rows * plan.max_columns() * std::int64_t{sizeof(float)};  // The multiplier's two buffers.
    if (std::ranges::any_of(plan.matrices, &PlannedMatrix::holds_experts))
      scratch_bytes_ += experts_.emplace(kernels_, plan_, options.max_tokens).scratch_bytes();
    require_memory(scratch_bytes_, "a step's activations", "lower max_num_batched_tokens or max_num_seqs");
    weights_.footprint.page_bytes = attention_.page_bytes();
  }

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] const Footprint& footprint() const { return weights_.footprint; }
  [[nodiscard]] std::int64_t scratch_bytes() const { return scratch_bytes_; }
  void allocate_cache(int pages) { attention_.allocate(pages); }
  void repeat_pages(int pages) { attention_.repeat_pages(pages); }

  /// The residual stream, with a row for each token.
  [[nodiscard]] float* residual() { return residual_.data(); }
  /// The logits, with a row for each sample.
  [[nodiscard]] const float* logits() const { return logits_.data(); }

  void run(const Pass& pass) {
    pass_ = pass;
    attention_.begin_step(pass.step->segments);
    if (plan_.embedding) embed(*plan_.embedding);
    for (std::size_t layer = 0; layer < plan_.blocks.size(); ++layer) {
      attend(layer, plan_.blocks[layer].attention);
      feed_forward(plan_.blocks[layer].mlp);
    }
    if (plan_.head) predict(*plan_.head);
  }

 private:
  Buffer<float> scratch(std::int64_t count) {
    scratch_bytes_ += count * std::int64_t{sizeof(float)};
    return Buffer<float>(count, Paging::kHuge);
  }

  [[nodiscard]] std::int64_t tokens() const { return attention_.tokens(); }

  /// y = matrix(norm(x)), for `rows` rows of x. y may be x.
  void gemm(MatrixId id, const Normalizer& norm, const float* x, std::int64_t rows, float* y, Write write) {
    const LoadedMatrix& matrix = weights_.matrices[id];
    multiplier_.set_input(x, rows, plan_.matrices[id].columns, norm);
    if (!pass_.taps.empty()) pass_.taps[id]->add(CpuTapInput{multiplier_.input(), static_cast<int>(rows)});
    if (id + 1 == pass_.taps.size()) return;  // No tap needs the output of the last matrix.
    pass_.mark(Phase::kGemm, id);
    const bool in_fp8 = rows >= matrix.least_fp8_tokens;
    if (in_fp8) multiplier_.round_input_to_fp8();
    multiplier_.multiply(in_fp8 && matrix.fp8_copy ? matrix.fp8_copy->view() : matrix.views.front(), matrix.bias, y,
                         write);
  }

  /// projected = matrix(norm(residual)).
  void read_residual(NormId norm, MatrixId id) {
    pass_.mark(Phase::kNorm, id);
    const Normalizer& normalizer = weights_.norms[norm];
    if (!plan_.norms[norm].replaces_residual)
      return gemm(id, normalizer, residual(), tokens(), projected_.data(), Write::kSet);
    for_each_token(tokens(), [&](std::int64_t t) { normalizer.apply_in_place(kernels_, residual() + (t * hidden_)); });
    gemm(id, {}, residual(), tokens(), projected_.data(), Write::kSet);
  }

  /// residual += norm(matrix(intermediate)).
  void add_to_residual(MatrixId id, std::optional<NormId> norm = {}) {
    if (!norm) return gemm(id, {}, intermediate_.data(), tokens(), residual(), Write::kAdd);
    gemm(id, {}, intermediate_.data(), tokens(), projected_.data(), Write::kSet);
    add_branch(norm);
  }

  /// residual += norm(projected).
  void add_branch(std::optional<NormId> norm) {
    for_each_token(tokens(), [&](std::int64_t t) {
      float* branch = projected_.data() + (t * hidden_);
      float* row = residual() + (t * hidden_);
      if (norm) weights_.norms[*norm].apply_in_place(kernels_, branch);
      std::transform(row, row + hidden_, branch, row, std::plus{});
    });
  }

  void embed(const Embedding& embedding) {
    pass_.mark(Phase::kNorm, embedding.table);
    for_each_token(tokens(), [&](std::int64_t t) {
      float* row = residual() + (t * hidden_);
      float* looked_up = intermediate_.data() + (t * plan_.matrices[embedding.table].columns);
      weights_.matrices[embedding.table].packed.front()->read_row(pass_.tokens[t], looked_up);
      if (embedding.positions) {
        weights_.matrices[*embedding.positions].packed.front()->read_row(attention_.position(t), row);
      } else {
        std::fill_n(row, hidden_, 0.0F);
      }
      if (embedding.projection) return;
      for (std::int64_t c = 0; c < hidden_; ++c) row[c] += embedding.scale * looked_up[c];
    });
    if (embedding.projection) add_to_residual(*embedding.projection);
  }

  void attend(std::size_t layer, const Attention& attention) {
    read_residual(attention.norm, attention.qkv);
    pass_.mark(Phase::kAttention, attention.qkv);
    attention_.run(layer, weights_, projected_.data(), intermediate_.data());
    add_to_residual(attention.out, attention.branch_norm);
  }

  void feed_forward(const Mlp& mlp) {
    if (mlp.router) return mix_experts(mlp);
    read_residual(mlp.norm, mlp.up);
    const std::int64_t width = plan_.matrices[mlp.down].columns;
    for_each_token(tokens(), [&](std::int64_t t) {
      kernels_.activate(mlp.activation, projected_.data() + (t * width * inputs_of(mlp.activation)), width,
                        intermediate_.data() + (t * width));
    });
    add_to_residual(mlp.down, mlp.branch_norm);
  }

  void mix_experts(const Mlp& mlp) {
    const Router& router = *mlp.router;
    pass_.mark(Phase::kNorm, router.matrix);
    const Normalizer& norm = weights_.norms[mlp.norm];
    float* const x = plan_.norms[mlp.norm].replaces_residual ? residual() : intermediate_.data();
    for_each_token(tokens(), [&](std::int64_t t) {
      const float* row = residual() + (t * hidden_);
      norm.apply(row, norm.measure(kernels_, row), 0, hidden_, x + (t * hidden_));
    });
    gemm(router.matrix, {}, x, tokens(), projected_.data(), Write::kSet);
    experts_->route(router, projected_.data(), tokens());

    const auto tap = [&](MatrixId id) { return pass_.taps.empty() ? nullptr : pass_.taps[id]; };
    pass_.mark(Phase::kGemm, mlp.up);
    experts_->run_up(weights_.matrices[mlp.up], mlp.activation, x, tap(mlp.up));
    if (!pass_.taps.empty()) return experts_->observe_down(*tap(mlp.down));
    pass_.mark(Phase::kGemm, mlp.down);
    experts_->run_down(weights_.matrices[mlp.down], projected_.data());
    add_branch(mlp.branch_norm);
  }

  void predict(const Head& head) {
    const MatrixId first = head.projection.value_or(head.matrix);
    pass_.mark(Phase::kNorm, first);
    const std::vector<SampleRequest>& samples = pass_.step->samples;
    float* const rows = intermediate_.data();
    float* next = rows;
    for (const SampleRequest& sample : samples) next = std::copy_n(residual() + (sample.row * hidden_), hidden_, next);
    gemm(first, weights_.norms[head.norm], rows, std::ssize(samples), head.projection ? rows : logits_.data(),
         Write::kSet);
    if (head.projection) gemm(head.matrix, {}, rows, std::ssize(samples), logits_.data(), Write::kSet);
    if (head.logit_cap == 0) return;
    constexpr std::int64_t kTaskLogits = 1 << 15;
    const std::int64_t count = std::ssize(samples) * plan_.vocab_size;
    run_tasks(ceil_div(count, kTaskLogits), [&](std::int64_t task) {
      const std::int64_t start = task * kTaskLogits;
      kernels_.soft_cap(logits_.data() + start, std::min(kTaskLogits, count - start), head.logit_cap);
    });
  }

  Plan plan_;
  std::int64_t hidden_;
  const Kernels& kernels_;
  PagedAttention attention_;
  Weights weights_;
  Multiplier multiplier_;
  std::optional<Experts> experts_;
  Pass pass_;

  std::int64_t scratch_bytes_ = 0;
  Buffer<float> residual_;
  /// The output of the GEMM that reads the residual, and the input of the one that adds to it.
  Buffer<float> projected_;
  Buffer<float> intermediate_;
  Buffer<float> logits_;
};

class CpuBackend final : public ProfilingBackend {
 public:
  CpuBackend(const Plan& plan, const TensorSource& tensors, const BackendOptions& options, const Progress& progress)
      : interpreter_(plan, tensors, options, progress),
        sampler_(plan.vocab_size, options.token_count, options.max_slots) {}

  [[nodiscard]] std::string device_name() const override { return describe_processor(chosen_instruction_set()); }
  [[nodiscard]] Footprint footprint() const override { return interpreter_.footprint(); }
  [[nodiscard]] std::int64_t free_bytes() const override {
    return std::max<std::int64_t>(0, free_memory() - interpreter_.scratch_bytes());
  }
  void allocate_cache(int pages) override { interpreter_.allocate_cache(pages); }
  [[nodiscard]] int pipeline_depth() const override { return 1; }

  void submit(const Step& step) override {
    tokens_ = step.tokens;
    for (auto token = tokens_.begin(); const Segment& segment : step.segments) {
      std::replace(token, token + segment.count, kLastDrawn, sampler_.last_drawn(segment.slot));
      token += segment.count;
    }
    marks_.clear();
    const Pass pass{.step = &step, .tokens = tokens_, .marks = profiling_ ? &marks_ : nullptr};
    const Plan& plan = interpreter_.plan();
    interpreter_.run(pass);
    pass.mark(Phase::kSampling, plan.head->matrix);
    for (const History& history : step.histories) sampler_.set_history(history);
    logits_ = {interpreter_.logits(), step.samples.size() * plan.vocab_size};
    results_ = sampler_.sample(logits_.data(), plan.vocab_size, step.samples, step.masks.data());
    pass.mark(Phase::kEnd, plan.head->matrix);
  }
  std::vector<SampleResult> collect() override { return std::exchange(results_, {}); }
  [[nodiscard]] std::span<const float> logits() const override { return logits_; }

  void set_profiling(bool on) override { profiling_ = on; }
  [[nodiscard]] std::vector<PhaseMark> marks() const override { return marks_; }
  void repeat_pages(int pages) override { interpreter_.repeat_pages(pages); }

 private:
  Interpreter interpreter_;
  sampling::Sampler sampler_;
  std::vector<Token> tokens_;
  std::span<const float> logits_;
  std::vector<SampleResult> results_;
  bool profiling_ = false;
  std::vector<PhaseMark> marks_;
};

class CpuRunner final : public CalibrationRunner {
 public:
  CpuRunner(const Plan& plan, const TensorSource& tensors, const BackendOptions& options, int pages)
      : interpreter_(plan, tensors, options, {}) {
    interpreter_.allocate_cache(pages);
  }

  void run(const Step& step, std::span<float> residual, std::span<Tap* const> taps) override {
    std::ranges::copy(residual, interpreter_.residual());
    interpreter_.run({.step = &step, .tokens = step.tokens, .taps = taps});
    if (taps.empty()) std::copy_n(interpreter_.residual(), residual.size(), residual.begin());
  }

 private:
  Interpreter interpreter_;
};

}  // namespace

std::unique_ptr<ProfilingBackend> make_backend(const Plan& plan, const TensorSource& tensors,
                                               const BackendOptions& options, const Progress& progress) {
  return std::make_unique<CpuBackend>(plan, tensors, options, progress);
}

std::unique_ptr<CalibrationRunner> make_runner(const Plan& plan, const TensorSource& tensors,
                                               const BackendOptions& options, int pages) {
  return std::make_unique<CpuRunner>(plan, tensors, options, pages);
}

}  // namespace halfweight::cpu
