#pragma once

#include <vector>

#include "backend/gpu/kernels/attention/attention.h"

namespace halfweight::gpu {

/// The pages that a request has once some tokens have joined it.
template <typename Tokens>
int pages_of(const Tokens& tokens) {
  return ceil_div(tokens.position + tokens.count, kPageTokens);
}

/// Turns the scheduler's steps into `StepTables`, which hold all of attention's work: the splits of each decoded
/// token's context, and the `PrefillList` of prompts and drafts.
class StepLayout {
 public:
  /// What it needs to know of a model's attention.
  struct Layers {
    HeadShape heads;
    /// No layer sees more than this many tokens, unless it is 0.
    int window = 0;
    /// One for each of the `CacheGroups`.
    int page_tables = 1;
    CacheType cache = CacheType::kHalf;
  };

  struct SplitTargets {
    /// How many decode items keep the GPU busy. A step with much context gets more.
    int items = 0;
    /// How many give each block of the persistent kernel one, or 0 if no step is to use that kernel.
    int persistent_items = 0;
  };

  struct Written {
    /// A step without a prompt is padded to one of a few sizes.
    StepShape shape;
    std::size_t bytes = 0;
  };

  StepLayout(const DeviceInfo& device, const BackendOptions& options, const Layers& layers, SplitTargets targets);

  /// No step's shape exceeds this in any field.
  [[nodiscard]] StepShape largest() const;
  [[nodiscard]] std::size_t max_bytes() const;

  /// Where the tables of a step of this shape lie in a block of memory.
  [[nodiscard]] StepTables locate(const StepShape& shape, std::byte* block) const;
  /// Fills the tables, in a block of `max_bytes`. If the step has no tokens, its rows get token 0.
  Written write(const Step& step, std::byte* block) const;

 private:
  /// A row that takes decode attention.
  struct Decoded {
    int row = 0;
    /// How many pages it attends to, and in how many splits.
    int pages = 0;
    int splits = 0;
  };

  /// Also gives the `decoded` rows their splits.
  [[nodiscard]] StepShape shape_of(const Step& step, std::vector<Decoded>& decoded) const;
  [[nodiscard]] bool decodes(const Step& step, const Segment& segment) const;
  [[nodiscard]] int prefill_pages(const Step& step) const;
  /// The room for a 16-bit copy of an FP8 cache, and whether the step is to make one.
  [[nodiscard]] int widened_pages() const;
  [[nodiscard]] bool widens(const Step& step) const;
  [[nodiscard]] int visible_pages(int position) const;
  /// Their `splits` are still 0.
  [[nodiscard]] std::vector<Decoded> decoded_rows(const Step& step) const;
  void split(std::vector<Decoded>& rows, bool persistent) const;
  [[nodiscard]] int most_items() const { return 4 * targets_.items; }
  [[nodiscard]] int splits_of(int pages, std::int64_t total_pages, bool persistent) const;

  /// Writes the rows and the page tables, and returns the size of those tables.
  [[nodiscard]] std::size_t write_rows(const Step& step, const StepShape& shape, const StepTables& tables) const;
  static void write_decode_items(std::vector<Decoded> decoded, const StepShape& shape, const StepTables& tables);
  /// Returns the size of the page tables and the list's items together.
  [[nodiscard]] std::size_t write_prefill(const Step& step, const StepShape& shape, const StepTables& tables,
                                          std::size_t page_table_bytes) const;

  BackendOptions options_;
  Layers layers_;
  SplitTargets targets_;
  int multiprocessors_;
  /// The portable kernels take a prompt row by row, and split only the contexts of decode items.
  bool is_portable_;
};

}  // namespace halfweight::gpu
