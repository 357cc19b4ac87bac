// Forecasts how many more pages of the KV cache the running sequences will need, so that the scheduler does not start a
// sequence that it would later have to preempt. The idea is that of the Past-Future scheduler (Gong et al., 2025).
#pragma once

#include <algorithm>
#include <vector>

namespace halfweight {

/// A sequence's expected future: over `steps` steps it takes `growth` more pages, and then it frees those and `freed`.
struct PageDemand {
  int steps = 1;
  int growth = 0;
  int freed = 0;
};

class CacheForecast {
 public:
  void assign(std::vector<PageDemand> demands) {
    demands_ = std::move(demands);
    std::ranges::sort(demands_, {}, &PageDemand::steps);
  }
  void add(const PageDemand& demand) {
    demands_.insert(std::ranges::upper_bound(demands_, demand.steps, {}, &PageDemand::steps), demand);
  }

  /// The most pages beyond today's that are in use at any time while `newcomer` runs, with its growth.
  [[nodiscard]] double peak_with(const PageDemand& newcomer) const {
    // Use rises between the ends of sequences, so it peaks just before one of them.
    double rate = rate_of(newcomer);
    for (const PageDemand& demand : demands_) rate += rate_of(demand);
    double freed = 0;
    double peak = 0;
    for (const PageDemand& demand : demands_) {
      if (demand.steps >= newcomer.steps) break;
      peak = std::max(peak, (rate * demand.steps) - freed);
      rate -= rate_of(demand);
      freed += demand.freed;
    }
    return std::max(peak, (rate * newcomer.steps) - freed);
  }

 private:
  static double rate_of(const PageDemand& demand) { return static_cast<double>(demand.growth) / demand.steps; }

  /// Sorted by `steps`.
  std::vector<PageDemand> demands_;
};

}  // namespace halfweight
