#pragma once

#include <numeric>
#include <vector>

namespace halfweight {

/// Hands out the numbers below a limit: cache pages, or slots. The number returned last is taken first, which keeps the
/// memory in use small.
class Pool {
 public:
  explicit Pool(int size) : free_(size) { std::iota(free_.rbegin(), free_.rend(), 0); }

  [[nodiscard]] int available() const { return static_cast<int>(free_.size()); }

  /// One must be available.
  int take() {
    const int number = free_.back();
    free_.pop_back();
    return number;
  }

  void give_back(int number) { free_.push_back(number); }

 private:
  std::vector<int> free_;
};

}  // namespace halfweight
