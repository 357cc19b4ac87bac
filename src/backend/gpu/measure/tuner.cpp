// Finds a model's crossovers and its attention splits by timing them.
#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "backend/gpu/exec/lower.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/measure/attention_rig.h"
#include "backend/gpu/measure/choice.h"
#include "backend/gpu/measure/linear_rig.h"
#include "backend/gpu/tuning/table.h"
#include "backend/timing.h"
#include "format/host_packer.h"

namespace halfweight::gpu {
namespace {

constexpr std::array kGemvTokens{1, 2, 3, 4};
static_assert(kGemvTokens.back() == kMaxGemvTokens);
constexpr std::array kFlatTokens{16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192};
/// The head multiplies only the rows that a step samples.
constexpr int kMostHeadTokens = 256;

/// The batch sizes and contexts on which attention is timed.
constexpr std::array<std::array<int, 2>, 8> kSplitCases{
    {{1, 1024}, {1, 4096}, {1, 16384}, {4, 2048}, {9, 2048}, {12, 512}, {16, 1024}, {20, 1024}}};
constexpr std::array kSplitMultiples{0.5, 1.5, 2.0, 3.0, 4.0};

/// The codec that a matrix takes, judged by its first rows.
format::Codec likely_codec(const PlannedMatrix& planned, const Model& model) {
  if (planned.quantization) return {.values = format::value_code_of(*planned.quantization)};
  std::vector<Half> sample(static_cast<std::size_t>(std::min(planned.rows(), format::kTileRows)) * planned.columns);
  planned.read_rows(*model.tensors, 0, model.plan.dtype, sample);
  return format::choose_codec(format::summarize_rows(sample, planned.columns), planned.columns, model.plan.dtype,
                              planned.storage);
}

/// The first matrix of each shape and codec that has a choice of paths.
std::vector<const PlannedMatrix*> distinct_matrices(const Model& model) {
  std::set<MatrixShape> seen;
  std::vector<const PlannedMatrix*> distinct;
  const DType dtype = model.plan.dtype;
  for (const PlannedMatrix& planned : model.plan.matrices) {
    // A mixture's matrices have kernels of their own, with no choice of paths.
    if (planned.is_table() || planned.holds_experts() || planned.role == MatrixRole::kRouter) continue;
    const format::Codec codec = likely_codec(planned, model);
    if (is_always_flat(codec)) continue;
    if (seen.insert({padded_rows(planned), planned.columns, codec, dtype}).second) distinct.push_back(&planned);
  }
  return distinct;
}

/// Among `least` and `counts`, the most tokens that should take the lower path.
TuneReport::Choice find_crossover(const LinearRig& rig, Path lower, Path upper, std::span<const int> counts, int least,
                                  int built_in) {
  const std::array runners{rig.runner(only(lower, rig.shape()), counts.back()),
                           rig.runner(only(upper, rig.shape()), counts.back())};
  std::vector<std::array<double, 2>> times;
  for (const int tokens : counts) {
    // A lower path that has fallen this far behind does not catch up, and takes long to time.
    const bool decided = !times.empty() && times.back()[0] > 2 * times.back()[1];
    times.push_back(decided ? times.back() : std::array{rig.time(runners[0], tokens), rig.time(runners[1], tokens)});
  }
  std::vector<int> candidates(counts.begin(), counts.end());
  candidates.push_back(least);
  return choose(built_in, candidates, static_cast<int>(counts.size()),
                [&](int crossover, int i) { return times[i][counts[i] <= crossover ? 0 : 1]; });
}

TuneReport::Choice find_attention_splits(const HeadShape& shape, DType dtype, int max_positions, Stream stream) {
  const int built_in = Tuning{}.attention_splits(stream.device(), shape);
  std::array<int, kSplitMultiples.size()> candidates{};
  std::ranges::transform(kSplitMultiples, candidates.begin(), [&](double multiple) {
    return std::clamp(static_cast<int>(multiple * built_in), 1, kMaxAttentionSplits);
  });
  std::optional<AttentionRig> rig;
  int rigged = -1;
  return choose(built_in, candidates, kSplitCases.size(), [&](int attention_splits, int i) {
    if (std::exchange(rigged, i) != i) {
      const auto [batch, context] = kSplitCases[i];
      rig.reset();
      rig = AttentionRig::for_timing(
          AttentionProblem::uniform(shape, dtype, batch, std::min(context, max_positions), false), attention_splits,
          stream);
    }
    rig->set_splits(attention_splits);
    return rig->time(true);
  });
}

}  // namespace

TuneReport tune(const Model& model, const Progress& progress) {
  const Plan& plan = model.plan;
  check_limits(plan);
  Context& context = Context::of(kDefaultGpu);
  const DeviceScope scope(context);
  const OwnedStream stream{context};
  TuneReport report{.device_name = context.device().name, .table = table_path(context.device())};
  const auto note = [&](const auto& subject, const char* setting, TuneReport::Choice choice) {
    choice.subject = label(subject);
    choice.setting = setting;
    return report.choices.emplace_back(std::move(choice)).tuned;
  };
  const std::vector<const PlannedMatrix*> matrices = distinct_matrices(model);
  int done = 0;
  const auto advance = [&] {
    if (progress) progress("Tuning", done++, std::ssize(matrices) + 1);
  };

  Tuning tuning;
  advance();
  const HeadShape heads = head_shape(plan);
  // The report calls this setting "wave_items", as programs that read it expect.
  tuning.attention[heads] =
      note(heads, "wave_items", find_attention_splits(heads, plan.dtype, model.max_positions, stream.get()));
  advance();
  for (const PlannedMatrix* planned : matrices) {
    const int most = planned->role == MatrixRole::kHead ? kMostHeadTokens : kFlatTokens.back();
    const LinearRig rig(*planned, *model.tensors, plan.dtype, most, has_epilogue(planned->role), stream.get());
    Crossovers& found = tuning.matrices[rig.shape()] = rig.crossovers({});
    if (has_gemv(context.device(), rig.matrix().codec)) {
      found.gemv_tokens = note(rig.shape(), "gemv_tokens",
                               find_crossover(rig, Path::kGemv, Path::kFlat, kGemvTokens, 0, found.gemv_tokens));
    }
    if (Blas::available()) {
      const std::span counts(kFlatTokens.begin(), std::ranges::upper_bound(kFlatTokens, most));
      found.flat_tokens = note(rig.shape(), "flat_tokens",
                               find_crossover(rig, Path::kFlat, Path::kExpand, counts, counts[0], found.flat_tokens));
    }
    advance();
  }
  save_tuning(context.device(), std::move(tuning));
  return report;
}

}  // namespace halfweight::gpu
