#pragma once

#include <vector>

#include "backend/gpu/kernels/common/step_tables.h"

namespace halfweight::gpu {

/// The pages that a request has once some tokens have joined it.
template <typename Tokens>
int pages_of(const Tokens& tokens) {
  return ceil_div(tokens.position + tokens.count, kPageTokens);
}

/// Turns the scheduler's steps into `StepTables`, and decides how each decoded token's context is split.
class StepLayout {
 public:
  struct SplitTargets {
    /// How many decode items keep the GPU busy. A step with much context gets more.
    int items = 0;
    /// How many give each block of the persistent kernel one, or 0 if no step is to use that kernel.
    int persistent_items = 0;
  };

  /// No layer sees more than `window` tokens, unless that is 0.
  StepLayout(const BackendOptions& options, SplitTargets targets, int window = 0);

  /// No step's shape exceeds this in any field.
  [[nodiscard]] StepShape largest() const;
  [[nodiscard]] std::size_t max_bytes() const;

  /// A step that only decodes is padded to one of a few sizes.
  [[nodiscard]] StepShape shape_of(const Step& step) const;
  /// Where the tables of a step of this shape lie in a block of memory.
  [[nodiscard]] static StepTables locate(const StepShape& shape, std::byte* block);
  /// Fills the tables, and returns the bytes used. If the step has no tokens, its rows get token 0. The shape may have
  /// more rows, samples and items than `shape_of` gave, up to the `largest`: the rest is padding.
  std::size_t write(const Step& step, const StepShape& shape, std::byte* block) const;

 private:
  [[nodiscard]] int visible_pages(int position) const;
  /// For each decode row, how many pages it attends to.
  [[nodiscard]] std::vector<int> decoded_pages(const Step& step) const;
  [[nodiscard]] int most_items() const { return 4 * targets_.items; }
  [[nodiscard]] int splits_of(int pages, std::int64_t total_pages, bool persistent) const;

  BackendOptions options_;
  SplitTargets targets_;
  int window_;
};

}  // namespace halfweight::gpu
