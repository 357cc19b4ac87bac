#include "backend/gpu/exec/gemm_runner.h"

#include <algorithm>
#include <set>

#include "backend/gpu/kernels/elementwise/elementwise.h"
#include "backend/gpu/kernels/fp8_gemm/fp8_gemm.h"

namespace halfweight::gpu {
namespace {

constexpr std::int64_t kMaxSlabValues = std::int64_t{1} << 27U;
/// With fewer tokens, a GEMM's sums take little of its time.
constexpr int kLeastRoundedTokens = 128;

int slab_rows(const MatrixShape& matrix) {
  const auto slabs = ceil_div(std::int64_t{matrix.rows} * pitch_of(matrix.columns), kMaxSlabValues);
  return round_up(ceil_div(matrix.rows, static_cast<int>(slabs)), format::kTileRows);
}

Slab slab_of(const PackedMatrix* matrix, int first_row) {
  if (matrix == nullptr) return {};
  return {matrix, first_row, std::min(slab_rows(matrix->shape()), pitch_of(matrix->rows) - first_row)};
}

/// Whether an expanded GEMM with an epilogue takes a kernel of ours, which fuses it, in place of the library's.
bool fuses_expanded(const DeviceInfo& device, const StreamK& schedule) {
  return schedule.splits == 0 && schedule.sum_type == DType::kBFloat16 && has_fp8_gemm(device);
}

}  // namespace

GemmPlanner::GemmPlanner(DeviceInfo device, std::span<const GemmUse> uses, const Tuning& tuning)
    : device_(std::move(device)), least_tile_tokens_(tuning.techniques.flat_gemm ? 8 : 64) {
  for (const GemmUse& use : uses) {
    const Choices first{tuning.crossovers(device_, use.matrix, use.has_epilogue)};
    Choices& choices = choices_.try_emplace(use.matrix, first).first->second;
    choices.may_round_sums = choices.may_round_sums && use.may_round_sums;
    if (choices.crossovers.path(use.max_tokens) == Path::kExpand && !Blas::available()) misses_blas_ = true;
  }
}

bool GemmPlanner::expands(const MatrixShape& matrix, int tokens) const {
  return choices_.at(matrix).crossovers.path(tokens) == Path::kExpand && Blas::available();
}

StreamK GemmPlanner::schedule(const MatrixShape& matrix, int tokens) const {
  const auto& [crossovers, may_round_sums] = choices_.at(matrix);
  if (expands(matrix, tokens)) {
    // The library writes only float32 or the type of its inputs, and float16 sums could overflow.
    const bool rounds = may_round_sums && matrix.dtype == DType::kBFloat16 && tokens >= kLeastRoundedTokens;
    return {.sum_type = rounds ? DType::kBFloat16 : DType::kAuto};
  }
  const int least_tokens = crossovers.path(tokens) == Path::kGemv ? 1 : least_tile_tokens_;
  const FlatTile tile = choose_tile(device_, matrix, tokens, least_tokens);
  StreamK schedule = schedule_flat(device_, matrix, tokens, tile);
  if (!may_round_sums) schedule.sum_type = DType::kAuto;
  return schedule;
}

GemmRunner::GemmRunner(Context& context, std::span<const GemmUse> uses, const Tuning& tuning)
    : planner_(context.device(), uses, tuning) {
  std::size_t partials = 0;
  std::size_t mailboxes = 0;
  std::size_t reordered = 0;
  std::set<std::tuple<MatrixShape, int, bool>> seen;
  for (const auto& [matrix, max_tokens, has_epilogue, has_column_order, may_round_sums, ahead] : uses) {
    if (has_column_order)
      reordered = std::max(reordered, static_cast<std::size_t>(max_tokens) * pitch_of(matrix.columns));
    if (planner_.expands(matrix, max_tokens)) {
      const bool has_several_slabs = slab_rows(matrix) < pitch_of(matrix.rows);
      expander_.reserve(sizeof(Half) * slab_rows(matrix) * pitch_of(matrix.columns), ahead || has_several_slabs);
      if (!blas_) blas_ = std::make_unique<Blas>(context);
    }
    if (!seen.emplace(matrix, max_tokens, has_epilogue).second) continue;
    for (int tokens = 1; tokens <= max_tokens; ++tokens) {
      const StreamK schedule = planner_.schedule(matrix, tokens);
      if (fuses_epilogue(schedule)) mailboxes = std::max(mailboxes, schedule.mailbox_floats());
      if (fuses_epilogue(schedule) && has_epilogue) continue;
      const bool expands = schedule.splits == 0;
      if (fuses_expanded(context.device(), schedule) && has_epilogue) continue;
      const std::size_t sums = expands ? static_cast<std::size_t>(tokens) * pitch_of(matrix.rows) : schedule.floats();
      partials = std::max(partials, schedule.sum_type == DType::kBFloat16 ? sums / 2 : sums);
    }
  }
  partials_ = DeviceBuffer<float>(partials);
  mailboxes_ = make_mailboxes(mailboxes);
  reordered_ = DeviceBuffer<Half>(reordered);
}

void GemmRunner::launch(Gemm gemm, Stream stream) const {
  if (const std::int32_t* order = gemm.matrix->column_order.data()) {
    launch_reorder({.x = gemm.x, .order = order, .columns = gemm.matrix->columns, .out = reordered_.data()},
                   gemm.tokens, stream);
    gemm.x = reordered_.data();
  }
  const auto& [matrix, x, tokens, schedule, epilogue, next] = gemm;
  FlatProblem problem{.x = x, .tokens = tokens, .schedule = schedule};
  if (epilogue.out != nullptr && fuses_epilogue(schedule)) {
    problem.epilogue = epilogue;
    problem.mailboxes = mailboxes_.data();
    return launch_flat(*matrix, problem, stream);
  }
  if (epilogue.out != nullptr && fuses_expanded(stream.device(), schedule)) return expand_and_activate(gemm, stream);
  problem.partials = partials();
  schedule.splits > 0 ? launch_flat(*matrix, problem, stream) : expand_and_multiply(gemm, stream);
  if (epilogue.out == nullptr) return;
  launch_activation(sums_of(gemm, partials()), epilogue.activation, tokens, matrix->dtype, epilogue.out, stream);
}

PartialSums GemmRunner::multiply(const PackedMatrix& matrix, const Half* x, int tokens, const Epilogue& epilogue,
                                 Stream stream) const {
  const Gemm gemm{&matrix, x, tokens, planner_.schedule(matrix.shape(), tokens), epilogue};
  launch(gemm, stream);
  return sums_of(gemm, partials());
}

template <typename Multiply>
void GemmRunner::for_each_slab(const Gemm& gemm, Stream stream, const Multiply& multiply) const {
  const int pitch = pitch_of(gemm.matrix->rows);
  for (int first = 0; first < pitch;) {
    const Slab slab = slab_of(gemm.matrix, first);
    first += slab.rows;
    const Slab next = first < pitch ? slab_of(gemm.matrix, first) : slab_of(gemm.next, 0);
    multiply(slab, expander_.expand<Half>(slab, next, stream));
  }
}

void GemmRunner::expand_and_multiply(const Gemm& gemm, Stream stream) const {
  const bool rounds = gemm.schedule.sum_type == DType::kBFloat16;
  for_each_slab(gemm, stream, [&](const Slab& slab, const Half* weights) {
    const int first = slab.first_row;
    blas_->multiply({.weights = weights,
                     .x = gemm.x,
                     .out = partials() + (rounds ? first / 2 : first),
                     .rows = slab.rows,
                     .columns = gemm.matrix->columns,
                     .tokens = gemm.tokens,
                     .out_pitch = pitch_of(gemm.matrix->rows),
                     .dtype = gemm.matrix->dtype,
                     .float_out = !rounds},
                    stream);
  });
}

void GemmRunner::expand_and_activate(const Gemm& gemm, Stream stream) const {
  const Epilogue& whole = gemm.epilogue;
  const int inputs = inputs_of(whole.activation);
  for_each_slab(gemm, stream, [&](const Slab& slab, const Half* weights) {
    const int first = slab.first_row;
    const fp8::PlainProblem problem{.weights = weights,
                                    .x = gemm.x,
                                    .rows = slab.rows,
                                    .columns = gemm.matrix->columns,
                                    .tokens = gemm.tokens,
                                    .epilogue = {whole.bias == nullptr ? nullptr : whole.bias + first, whole.activation,
                                                 whole.out + (first / inputs)},
                                    .out_pitch = pitch_of(gemm.matrix->rows) / inputs};
    if constexpr (is_built(KernelSet::kHopper)) fp8::launch_gemm(problem, stream);
  });
}

}  // namespace halfweight::gpu
