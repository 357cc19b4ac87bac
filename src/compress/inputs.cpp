#include "compress/inputs.h"

#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <utility>

#include "base/parallel.h"
#include "base/text.h"
#include "checkpoint/json.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

using pruning::Hessian;
using pruning::Workbench;

// An expert with more weights than this keeps a device busy by itself, as Mixtral's do.
constexpr std::int64_t kLargestSmallExpert = 1 << 25;
constexpr std::int64_t kMostExpertsAtOnce = 32;
// What a solver holds for each weight, at most.
constexpr std::int64_t kSolverBytesPerWeight = 20;

// How many experts are measured in one pass over the tokens, and how many of those are changed at once.
struct ExpertSchedule {
  int per_pass = 1;
  int at_once = 1;
};

// What is added to the sums of an input: `weight` times those of `layer`, if there is one, and `diagonal` to each
// square.
template <typename Kind>
struct Prior {
  const Kind* layer = nullptr;
  double weight = 0;
  double diagonal = 0;
};

// What `kFlatPriorTokens` add to the sum of squares of a usual channel, given the sums of `tokens`. It takes the
// median, since a few channels of some experts are thousands of times as large as the others.
double flat_prior(std::vector<double> squares, std::int64_t tokens) {
  std::erase(squares, 0.0);
  if (squares.empty()) return 1;
  const auto median = squares.begin() + (std::ssize(squares) / 2);
  std::ranges::nth_element(squares, median);
  return *median * kFlatPriorTokens / static_cast<double>(tokens);
}

void require_finite_sums(const Tap& tap, BlockWeights& weights, MatrixId id, int expert) {
  const auto is_finite = [](double sum) { return sum <= std::numeric_limits<float>::max(); };
  if (std::ranges::all_of(tap.squares(), is_finite)) return;
  const Plan& plan = weights.plan();
  const std::span<StoredMatrix> readers = weights.matrices(id, expert);
  throw Error(
      text("the input of ", shown(readers.empty() ? plan.matrices[id].parts[0].weight : readers[0].info.name),
           " overflowed during calibration; ",
           plan.dtype == DType::kFloat16 ? "use --dtype bfloat16" : "check the checkpoint's weights and config"));
}

// The tap of one of a plan's matrices. It passes each expert's inputs on to that expert's sums, if it has any now.
template <typename Kind>
class Splitter final : public Tap {
 public:
  struct Sums {
    std::unique_ptr<Kind> tap;
    std::int64_t tokens = 0;
  };

  Splitter(const Workbench& workbench, const PlannedMatrix& matrix) : workbench_(&workbench), matrix_(&matrix) {}

  void add(const TapInput& input) override {
    if (sums_.empty()) return;
    workbench_->split(*matrix_, input, [&](int expert, const TapInput& own, int tokens) {
      const auto sums = sums_.find(expert);
      if (sums == sums_.end()) return;
      sums->second.tap->add(own);
      sums->second.tokens += tokens;
    });
  }
  // It has no sums of its own.
  [[nodiscard]] std::vector<double> squares() const override { return {}; }

  void start(int expert, std::unique_ptr<Kind> tap) { sums_[expert].tap = std::move(tap); }
  Sums finish(int expert) { return std::move(sums_.extract(expert).mapped()); }

 private:
  const Workbench* workbench_;
  const PlannedMatrix* matrix_;
  std::map<int, Sums> sums_;
};

// The passes over the calibration's tokens for one block. `Kind` is the tap that sums an input.
template <typename Kind>
class Passes {
 public:
  using Make = std::unique_ptr<Kind> (Workbench::*)(int);
  using Change = std::function<void(Kind&, const Prior<Kind>&, std::span<StoredMatrix>)>;

  Passes(const BlockJob& job, Make make, Change change) : job_(job), make_(make), change_(std::move(change)) {
    for (const PlannedMatrix& matrix : plan_.matrices) {
      splitters_.push_back(std::make_unique<Splitter<Kind>>(job.calibration->workbench(), matrix));
    }
  }

  // An expert's inputs depend on no other expert. So as long as the other matrices are changed last, a later pass
  // measures what the first would have.
  std::vector<std::int64_t> run(ExpertSchedule schedule) {
    const int experts = mlp_.router ? mlp_.router->experts : 0;
    std::vector<MatrixId> others;
    for (MatrixId id = 0; id < plan_.matrices.size(); ++id) {
      if (!plan_.matrices[id].holds_experts() && id != job_.postponed) others.push_back(id);
    }
    for (const MatrixId id : others) start(id, 0);
    int end = std::min(schedule.per_pass, experts);
    measure(0, end, job_.step);
    std::map<MatrixId, std::unique_ptr<Kind>> sums;
    for (const MatrixId id : others) sums[id] = finish(id, 0).tap;

    std::vector<std::int64_t> tokens;
    for (int first = 0; first < experts; first = static_cast<int>(tokens.size())) {
      if (first == end) {
        end = std::min(end + schedule.per_pass, experts);
        measure(first, end, job_.poll);
      }
      change_experts(first, std::min(first + schedule.at_once, end), *sums.at(mlp_.router->matrix), tokens);
      job_.poll();
    }
    for (auto& [id, tap] : sums) {
      if (plan_.matrices[id].is_compressible()) change_(*tap, {}, job_.weights->matrices(id, 0));
      tap.reset();
    }
    return tokens;
  }

 private:
  void start(MatrixId id, int expert) {
    splitters_[id]->start(expert, std::invoke(make_, job_.calibration->workbench(), plan_.matrices[id].columns));
  }

  // Runs a pass that sums the inputs of these experts, and of whatever else has been started.
  void measure(int first_expert, int end_expert, const Tick& tick) {
    for (int expert = first_expert; expert < end_expert; ++expert) {
      for (const MatrixId id : {mlp_.up, mlp_.down}) start(id, expert);
    }
    std::vector<Tap*> taps(splitters_.size());
    std::ranges::transform(splitters_, taps.begin(), [](const auto& splitter) { return splitter.get(); });
    job_.calibration->observe(plan_, *job_.weights, taps, tick);
  }

  typename Splitter<Kind>::Sums finish(MatrixId id, int expert) {
    auto sums = splitters_[id]->finish(expert);
    require_finite_sums(*sums.tap, *job_.weights, id, expert);
    return sums;
  }

  // Changes these experts, each on a thread of its own, and appends their numbers of tokens to `tokens`. `layer` holds
  // the sums of the router's input, which is that of all tokens.
  void change_experts(int first, int end, const Kind& layer, std::vector<std::int64_t>& tokens) {
    std::vector<std::pair<std::unique_ptr<Kind>, std::unique_ptr<Kind>>> sums;
    for (int expert = first; expert < end; ++expert) {
      auto [up, own_tokens] = finish(mlp_.up, expert);
      sums.emplace_back(std::move(up), finish(mlp_.down, expert).tap);
      tokens.push_back(own_tokens);
    }
    const double layer_weight = kLayerPriorTokens / static_cast<double>(job_.calibration->tokens());
    parallel_for(end - first, [&](std::int64_t i) {
      const int expert = first + static_cast<int>(i);
      const auto [up, down] = std::move(sums[i]);
      change_(*up, {.layer = &layer, .weight = layer_weight}, job_.weights->matrices(mlp_.up, expert));
      change_(*down, {.diagonal = flat_prior(down->squares(), tokens[expert])},
              job_.weights->matrices(mlp_.down, expert));
    });
  }

  const BlockJob& job_;
  const Plan& plan_ = job_.weights->plan();
  const Mlp& mlp_ = plan_.blocks.front().mlp;
  Make make_;
  Change change_;
  std::vector<std::unique_ptr<Splitter<Kind>>> splitters_;
};

ExpertSchedule schedule_for_hessians(const BlockJob& job) {
  const Plan& plan = job.weights->plan();
  const Mlp& mlp = plan.blocks.front().mlp;
  std::int64_t hessian_bytes = 0;
  std::int64_t weights = 0;
  for (const MatrixId id : {mlp.up, mlp.down}) {
    const PlannedMatrix& matrix = plan.matrices[id];
    hessian_bytes += std::int64_t{sizeof(float)} * matrix.columns * matrix.columns;
    weights += matrix.weights() / matrix.experts;
  }
  const auto affordable = [&](std::int64_t bytes, std::int64_t most) {
    return static_cast<int>(std::clamp<std::int64_t>(job.hessian_bytes / bytes, 1, most));
  };
  const std::int64_t threads =
      weights > kLargestSmallExpert ? 1 : std::min<std::int64_t>(thread_count(), kMostExpertsAtOnce);
  return {.per_pass = affordable(hessian_bytes, plan.matrices[mlp.up].experts),
          .at_once = affordable(hessian_bytes + (kSolverBytesPerWeight * weights), threads)};
}

}  // namespace

std::vector<std::int64_t> change_by_squares(
    const BlockJob& job, const std::function<void(std::span<const double>, std::span<StoredMatrix>)>& change) {
  const auto with_prior = [&](const Tap& tap, const Prior<Tap>& prior, std::span<StoredMatrix> readers) {
    std::vector<double> squares = tap.squares();
    const std::vector<double> layer =
        prior.layer != nullptr ? prior.layer->squares() : std::vector<double>(squares.size());
    for (std::size_t i = 0; i < squares.size(); ++i) squares[i] += (prior.weight * layer[i]) + prior.diagonal;
    change(squares, readers);
  };
  return Passes<Tap>(job, &Workbench::make_tap, with_prior)
      .run({.per_pass = job.weights->plan().matrices.back().experts});
}

std::vector<std::int64_t> change_by_hessians(const BlockJob& job,
                                             const std::function<void(Hessian&, std::span<StoredMatrix>)>& change) {
  const auto with_prior = [&](Hessian& hessian, const Prior<Hessian>& prior, std::span<StoredMatrix> readers) {
    if (prior.layer != nullptr) hessian.add_sums(*prior.layer, static_cast<float>(prior.weight));
    if (prior.diagonal > 0) hessian.add_to_diagonal(static_cast<float>(prior.diagonal));
    change(hessian, readers);
  };
  return Passes<Hessian>(job, &Workbench::make_hessian, with_prior).run(schedule_for_hessians(job));
}

void change_by_drift(const BlockJob& job,
                     const std::function<void(Hessian&, const pruning::ErrorSums&, StoredMatrix&)>& change) {
  if (!job.postponed) return;
  const MatrixId id = *job.postponed;
  const PlannedMatrix& matrix = job.weights->plan().matrices[id];
  const auto hessian = job.calibration->workbench().make_hessian(matrix.columns);
  const auto drift = job.calibration->workbench().make_error_sums(matrix.rows(), matrix.columns);
  const auto add = [&](const TapInput& input, std::span<const float> source, std::span<const float> own) {
    hessian->add(input);
    drift->add(input, source, own);
  };
  job.calibration->observe_drift(job.weights->plan(), *job.weights, id, add, job.poll);
  require_finite_sums(*hessian, *job.weights, id, 0);
  change(*hessian, *drift, job.weights->matrices(id, 0).front());
}

}  // namespace halfweight
