#pragma once

#include <numeric>
#include <vector>

namespace halfweight {

/// Hands out the numbers below a limit, such as cache pages or slots. The number that was freed last is taken first,
/// which keeps the memory in use small.
class FreeList {
 public:
  explicit FreeList(int size) : free_(size) { std::iota(free_.rbegin(), free_.rend(), 0); }

  [[nodiscard]] int available() const { return static_cast<int>(free_.size()); }

  /// `available` must not be 0.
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
