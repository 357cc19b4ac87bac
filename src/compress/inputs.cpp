#include "compress/inputs.h"

#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <utility>

#include "base/text.h"
#include "checkpoint/json.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

using pruning::Hessian;
using pruning::Workbench;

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
  std::vector<std::int64_t> run(int experts_per_pass) {
    const int experts = mlp_.router ? mlp_.router->experts : 0;
    std::vector<MatrixId> others;
    for (MatrixId id = 0; id < plan_.matrices.size(); ++id) {
      if (!plan_.matrices[id].holds_experts()) others.push_back(id);
    }
    for (const MatrixId id : others) start(id, 0);
    int end = std::min(experts_per_pass, experts);
    measure(0, end, job_.step);
    std::map<MatrixId, std::unique_ptr<Kind>> sums;
    for (const MatrixId id : others) sums[id] = finish(id, 0).tap;

    std::vector<std::int64_t> tokens;
    for (int expert = 0; expert < experts; ++expert) {
      if (expert == end) {
        end = std::min(end + experts_per_pass, experts);
        measure(expert, end, job_.poll);
      }
      tokens.push_back(change_expert(expert, *sums.at(mlp_.router->matrix)));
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
    const auto is_finite = [](double sum) { return sum <= std::numeric_limits<float>::max(); };
    if (std::ranges::all_of(sums.tap->squares(), is_finite)) return sums;
    const std::span<StoredMatrix> readers = job_.weights->matrices(id, expert);
    throw Error(
        text("the input of ", shown(readers.empty() ? plan_.matrices[id].parts[0].weight : readers[0].info.name),
             " overflowed during calibration; ",
             plan_.dtype == DType::kFloat16 ? "use --dtype bfloat16" : "check the checkpoint's weights and config"));
  }

  // `layer` holds the sums of the router's input, which is that of all tokens. Returns the expert's number of tokens.
  std::int64_t change_expert(int expert, const Kind& layer) {
    const auto [up, tokens] = finish(mlp_.up, expert);
    const std::unique_ptr<Kind> down = finish(mlp_.down, expert).tap;
    const double layer_weight = kLayerPriorTokens / static_cast<double>(job_.calibration->tokens());
    change_(*up, {.layer = &layer, .weight = layer_weight}, job_.weights->matrices(mlp_.up, expert));
    change_(*down, {.diagonal = flat_prior(down->squares(), tokens)}, job_.weights->matrices(mlp_.down, expert));
    job_.poll();
    return tokens;
  }

  const BlockJob& job_;
  const Plan& plan_ = job_.weights->plan();
  const Mlp& mlp_ = plan_.blocks.front().mlp;
  Make make_;
  Change change_;
  std::vector<std::unique_ptr<Splitter<Kind>>> splitters_;
};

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
  return Passes<Tap>(job, &Workbench::make_tap, with_prior).run(job.weights->plan().matrices.back().experts);
}

std::vector<std::int64_t> change_by_hessians(const BlockJob& job,
                                             const std::function<void(Hessian&, std::span<StoredMatrix>)>& change) {
  const auto with_prior = [&](Hessian& hessian, const Prior<Hessian>& prior, std::span<StoredMatrix> readers) {
    if (prior.layer != nullptr) hessian.add_sums(*prior.layer, static_cast<float>(prior.weight));
    if (prior.diagonal > 0) hessian.add_to_diagonal(static_cast<float>(prior.diagonal));
    change(hessian, readers);
  };
  const Plan& plan = job.weights->plan();
  const Mlp& mlp = plan.blocks.front().mlp;
  std::int64_t expert_bytes = 0;
  for (const MatrixId id : {mlp.up, mlp.down}) {
    expert_bytes += std::int64_t{sizeof(float)} * plan.matrices[id].columns * plan.matrices[id].columns;
  }
  const auto per_pass = std::clamp<std::int64_t>(job.hessian_bytes / expert_bytes, 1, plan.matrices[mlp.up].experts);
  return Passes<Hessian>(job, &Workbench::make_hessian, with_prior).run(static_cast<int>(per_pass));
}

}  // namespace halfweight
