#include "backend/gpu/exec/gemm_runner.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "backend/gpu/kernels/gemm/expand.h"
#include "backend/gpu/kernels/norm/norm.h"

namespace halfweight::gpu {
namespace {

constexpr std::int64_t kMaxSlabValues = std::int64_t{1} << 27U;

int slab_rows(const PackedMatrix& matrix) {
  const auto slabs = ceil_div(std::int64_t{matrix.rows} * pitch_of(matrix.columns), kMaxSlabValues);
  return round_up(ceil_div(matrix.rows, static_cast<int>(slabs)), format::kTileRows);
}

}  // namespace

GemmRunner::GemmRunner(std::span<const Use> uses, const Tuning& tuning)
    : padding_(tuning.techniques.flat_gemm ? 8 : 64) {
  std::size_t partials = 0;
  std::size_t mailboxes = 0;
  std::size_t slab = 0;
  std::set<std::tuple<MatrixShape, int, bool>> seen;
  for (const auto& [matrix, max_tokens, has_epilogue] : uses) {
    const MatrixShape key = MatrixShape::of(*matrix);
    if (!seen.emplace(key, max_tokens, has_epilogue).second) continue;
    crossovers_.try_emplace(key, tuning.crossovers(key, has_epilogue));
    if (crossovers_.at(key).path(max_tokens) == Path::kExpand && !Blas::available()) misses_blas_ = true;
    for (int tokens = 1; tokens <= max_tokens; ++tokens) {
      const StreamK work = schedule(*matrix, tokens);
      if (fuses_epilogue(work)) mailboxes = std::max(mailboxes, work.mailbox_floats());
      if (fuses_epilogue(work) && has_epilogue) continue;
      partials = std::max(partials,
                          work.splits > 0 ? work.floats() : static_cast<std::size_t>(tokens) * pitch_of(matrix->rows));
      if (work.splits == 0)
        slab = std::max(slab, static_cast<std::size_t>(slab_rows(*matrix)) * pitch_of(matrix->columns));
    }
  }
  partials_ = DeviceBuffer<float>(partials);
  mailboxes_ = make_mailboxes(mailboxes);
  slab_ = DeviceBuffer<Half>(slab);
  if (slab > 0) blas_ = std::make_unique<Blas>();
}

StreamK GemmRunner::schedule(const PackedMatrix& matrix, int tokens) const {
  const Path path = crossovers_.at(MatrixShape::of(matrix)).path(tokens);
  if (path == Path::kExpand && Blas::available()) return {};
  return schedule_flat(matrix, tokens, choose_tile(matrix, tokens, path == Path::kGemv ? 1 : padding_));
}

PartialSums GemmRunner::multiply(const PackedMatrix& matrix, const Half* x, int tokens, cudaStream_t stream) const {
  const PartialSums partials{
      .data = partials_.data(), .schedule = schedule(matrix, tokens), .pitch = pitch_of(matrix.rows)};
  if (partials.schedule.splits > 0) {
    launch_flat(matrix, {.x = x, .tokens = tokens, .schedule = partials.schedule, .partials = partials_.data()},
                stream);
    return partials;
  }
  for (int first = 0; first < partials.pitch; first += slab_rows(matrix)) {
    const int rows = std::min(slab_rows(matrix), partials.pitch - first);
    launch_expand(matrix, first, rows, slab_.data(), stream);
    blas_->multiply({.weights = slab_.data(),
                     .x = x,
                     .out = partials_.data() + first,
                     .rows = rows,
                     .columns = matrix.columns,
                     .tokens = tokens,
                     .out_pitch = partials.pitch,
                     .dtype = matrix.dtype},
                    stream);
  }
  return partials;
}

void GemmRunner::multiply(const PackedMatrix& matrix, const Half* x, int tokens, const Epilogue& epilogue,
                          cudaStream_t stream) const {
  if (const StreamK work = schedule(matrix, tokens); fuses_epilogue(work)) {
    launch_flat(matrix,
                {.x = x, .tokens = tokens, .schedule = work, .epilogue = epilogue, .mailboxes = mailboxes_.data()},
                stream);
    return;
  }
  PartialSums partials = multiply(matrix, x, tokens, stream);
  partials.bias = epilogue.bias;
  launch_activation(partials, epilogue.activation, tokens, matrix.dtype, epilogue.out, stream);
}

std::optional<FlatProblem> GemmRunner::for_chain(const PackedMatrix& matrix, const Half* x, int tokens,
                                                 const Epilogue& epilogue) const {
  const StreamK work = schedule(matrix, tokens);
  if (!kPersistentTile.makes(work)) return std::nullopt;
  return FlatProblem{.x = x, .tokens = tokens, .schedule = work, .epilogue = epilogue};
}

}  // namespace halfweight::gpu
