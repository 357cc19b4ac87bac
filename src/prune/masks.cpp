#include "prune/masks.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#include "base/parallel.h"
#include "base/text.h"
#include "model/model.h"

namespace halfweight {
namespace {

// Orders weights as their scores do. Only a weight that is already zero has the key 0.
using Key = std::uint32_t;

// Turns the magnitudes of a row's weights into their scores, in place. A zero scores 0.
using Scorer = std::function<void(std::int64_t row, std::span<float> magnitudes)>;

constexpr int kLargestPattern = 64;
constexpr int kDigitBits = 11;
constexpr Key kDigitMask = (Key{1} << kDigitBits) - 1;

// The slack keeps a product such as 90 * 0.7, which floating point puts just under 63, from losing a weight.
std::int64_t share_of(std::int64_t count, double sparsity) {
  return static_cast<std::int64_t>(static_cast<double>(count) * sparsity * (1 + 1e-14));
}

// Consecutive rows whose weights compete with each other. Only one row's keys are held at a time, so a group can be
// a whole matrix at no cost in memory.
class Group {
 public:
  Group(StoredMatrix& matrix, std::int64_t first_row, std::int64_t rows, const Scorer& scorer)
      : matrix_(&matrix),
        first_row_(first_row),
        end_row_(first_row + rows),
        scorer_(&scorer),
        values_(matrix.columns()),
        keys_(matrix.columns()) {}

  std::int64_t prune(Sparsity sparsity) {
    if (const Pattern* pattern = std::get_if<Pattern>(&sparsity)) {
      return drop([&](std::int64_t column) { return outranked(column, *pattern); });
    }
    Cut cut = find_cut(share_of((end_row_ - first_row_) * matrix_->columns(), std::get<double>(sparsity)));
    return drop(
        [&](std::int64_t column) { return keys_[column] == cut.key ? cut.ties-- > 0 : keys_[column] < cut.key; });
  }

 private:
  // Every key below `key` goes, and the first `ties` of those that equal it.
  struct Cut {
    Key key = 0;
    std::int64_t ties = 0;
  };

  [[nodiscard]] std::span<std::byte> stored(std::int64_t row) const {
    return std::span(matrix_->bytes).subspan(row * matrix_->row_bytes(), matrix_->row_bytes());
  }

  std::span<const Key> keys(std::int64_t row) {
    if (row == scored_row_) return keys_;
    scored_row_ = row;
    convert(matrix_->info, stored(row), values_);
    for (std::size_t i = 0; i < keys_.size(); ++i) {
      keys_[i] = Key{values_[i] != 0};
      values_[i] = std::abs(values_[i]);
    }
    (*scorer_)(row, values_);
    for (std::size_t i = 0; i < keys_.size(); ++i) keys_[i] += std::bit_cast<Key>(values_[i]);
    return keys_;
  }

  // Radix selection: each pass counts the keys that share the digits found so far, and fixes one more digit.
  Cut find_cut(std::int64_t count) {
    Cut cut{.ties = count};
    Key known = 0;
    for (const int shift : {2 * kDigitBits, kDigitBits, 0}) {
      std::array<std::int64_t, kDigitMask + 1> histogram{};
      for (std::int64_t row = first_row_; row < end_row_; ++row) {
        for (const Key key : keys(row)) {
          if ((key & known) == cut.key) ++histogram[(key >> shift) & kDigitMask];
        }
      }
      Key digit = 0;
      while (histogram[digit] < cut.ties) cut.ties -= histogram[digit++];
      cut.key |= digit << shift;
      known |= kDigitMask << shift;
    }
    return cut;
  }

  // Whether, in the row that was scored last, enough of a weight's neighbours come before it to fill the pattern.
  [[nodiscard]] bool outranked(std::int64_t column, Pattern pattern) const {
    const std::int64_t first = column - (column % pattern.group);
    const std::int64_t end = std::min(first + pattern.group, std::ssize(keys_));
    int better = 0;
    for (std::int64_t i = first; i < end; ++i) better += static_cast<int>(keys_[i] + Key{i > column} > keys_[column]);
    return better >= pattern.kept;
  }

  // Asks `goes` about each column of each row, in order.
  std::int64_t drop(const auto& goes) {
    return matrix_->info.type.bytes == 2 ? drop_as<std::uint16_t>(goes) : drop_as<std::uint32_t>(goes);
  }

  template <typename Bits>
  std::int64_t drop_as(const auto& goes) {
    std::int64_t zeros = 0;
    for (std::int64_t row = first_row_; row < end_row_; ++row) {
      std::byte* element = stored(row).data();
      std::int64_t column = 0;
      for (const Key key : keys(row)) {
        const bool dropped = goes(column++);
        Bits bits = 0;
        std::memcpy(&bits, element, sizeof(bits));
        bits *= static_cast<Bits>(!dropped);  // No branch could predict it.
        std::memcpy(element, &bits, sizeof(bits));
        element += sizeof(bits);
        zeros += static_cast<int>(dropped) | static_cast<int>(key == 0);
      }
    }
    return zeros;
  }

  StoredMatrix* matrix_;
  std::int64_t first_row_;
  std::int64_t end_row_;
  const Scorer* scorer_;
  std::vector<float> values_;
  std::vector<Key> keys_;
  std::int64_t scored_row_ = -1;
};

Scorer ria_scorer(const StoredMatrix& matrix, std::span<const double> input_squares) {
  std::vector<double> rows(matrix.rows());
  std::vector<double> columns(matrix.columns());
  std::vector<float> values(matrix.columns());
  for (std::int64_t row = 0; row < matrix.rows(); ++row) {
    convert(matrix.info, std::span(matrix.bytes).subspan(row * matrix.row_bytes(), matrix.row_bytes()), values);
    for (std::size_t i = 0; i < values.size(); ++i) {
      rows[row] += std::abs(values[i]);
      columns[i] += std::abs(values[i]);
    }
  }
  const auto inverse = [](double sum) { return sum > 0 ? 1 / sum : 0; };
  std::ranges::transform(rows, rows.begin(), inverse);
  std::ranges::transform(columns, columns.begin(), inverse);
  std::vector<double> roots(input_squares.size());
  std::ranges::transform(input_squares, roots.begin(), [](double sum) { return std::sqrt(std::sqrt(sum)); });
  return [=](std::int64_t row, std::span<float> magnitudes) {
    for (std::size_t i = 0; i < magnitudes.size(); ++i) {
      magnitudes[i] = static_cast<float>(magnitudes[i] * (rows[row] + columns[i]) * roots[i]);
    }
  };
}

std::int64_t prune_whole_matrices(std::span<StoredMatrix> matrices, Sparsity sparsity,
                                  const std::function<Scorer(const StoredMatrix&)>& scorer_for) {
  std::atomic<std::int64_t> zeros = 0;
  parallel_for(std::ssize(matrices), [&](std::int64_t i) {
    const Scorer scorer = scorer_for(matrices[i]);
    zeros += Group(matrices[i], 0, matrices[i].rows(), scorer).prune(sparsity);
  });
  return zeros;
}

}  // namespace

Sparsity checked_sparsity(const PruneOptions& options) {
  if (!options.pattern) {
    check_sparsity(options.sparsity);
    return options.sparsity;
  }
  const auto [kept, group] = *options.pattern;
  if (kept < 1 || kept > group || group > kLargestPattern) {
    throw InvalidArgument(text("sparsity is ", kept, ":", group,
                               "; N:M keeps N of every M weights, so give N from 1 to M, and M up to ", kLargestPattern,
                               ", such as 2:4"));
  }
  return *options.pattern;
}

std::int64_t prune_by_magnitude(std::span<StoredMatrix> matrices, Sparsity sparsity) {
  return prune_whole_matrices(matrices, sparsity,
                              [](const StoredMatrix&) { return [](std::int64_t, std::span<float>) {}; });
}

std::int64_t prune_by_wanda(StoredMatrix& matrix, std::span<const double> input_squares, Sparsity sparsity) {
  std::vector<float> norms(input_squares.size());
  std::ranges::transform(input_squares, norms.begin(), [](double sum) { return static_cast<float>(std::sqrt(sum)); });
  const Scorer scorer = [&](std::int64_t /*row*/, std::span<float> magnitudes) {
    std::ranges::transform(magnitudes, norms, magnitudes.begin(), std::multiplies{});
  };
  std::atomic<std::int64_t> zeros = 0;
  parallel_for(matrix.rows(), [&](std::int64_t row) { zeros += Group(matrix, row, 1, scorer).prune(sparsity); });
  return zeros;
}

std::int64_t prune_by_ria(std::span<StoredMatrix> matrices, std::span<const std::vector<double>> taps,
                          Sparsity sparsity) {
  return prune_whole_matrices(matrices, sparsity,
                              [&](const StoredMatrix& matrix) { return ria_scorer(matrix, taps[matrix.operation]); });
}

}  // namespace halfweight
