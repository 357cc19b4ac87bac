#include "compress/masks.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <mutex>
#include <numeric>
#include <vector>

#include "base/parallel.h"

namespace halfweight {
namespace {

using pruning::Histogram;
using pruning::Key;
using pruning::Rank;

// Turns the magnitudes of a row's weights into their scores, in place.
using Scorer = std::function<void(std::int64_t row, std::span<float> magnitudes)>;

// The number of slices is fixed, so that sums over a matrix do not depend on the number of threads.
constexpr std::int64_t kSlices = 64;

// The rows of a matrix that one task handles. It holds the keys of one row at a time, and computes them anew each pass.
class Slice {
 public:
  Slice(StoredMatrix& matrix, std::int64_t index, const Scorer& scorer)
      : matrix_(&matrix),
        row_((index * matrix.rows() / kSlices) - 1),
        end_((index + 1) * matrix.rows() / kSlices),
        scorer_(&scorer),
        values_(matrix.columns()),
        scores_(matrix.columns()),
        keys_(matrix.columns()) {}

  // Scores the next row, if there is one.
  bool next() {
    if (++row_ == end_) return false;
    convert(matrix_->info, matrix_->row(row_), values_);
    std::ranges::transform(values_, scores_.begin(), [](float value) { return std::abs(value); });
    (*scorer_)(row_, scores_);
    for (std::size_t i = 0; i < keys_.size(); ++i) keys_[i] = pruning::key_of(values_[i], scores_[i]);
    return true;
  }

  void count(Histogram& histogram) const { pruning::count_buckets(keys_, histogram); }
  void gather(int bucket, std::vector<Rank>& ranks) const { pruning::gather_bucket(keys_, position(), bucket, ranks); }

  // Both zero some weights of the current row, and return how many zeros it then has.
  std::int64_t drop_below(Rank cut) {
    return drop([cut, keys = keys_.data(), first = position()](int column) {
      return pruning::rank_of(keys[column], first + column) < cut;
    });
  }
  std::int64_t drop_outranked(Pattern pattern) {
    return drop([pattern, keys = keys_.data(), columns = static_cast<int>(keys_.size())](int column) {
      const int index = column % pattern.group;
      const int first = column - index;
      return pruning::outranked(keys + first, std::min(pattern.group, columns - first), index, pattern.kept);
    });
  }

 private:
  [[nodiscard]] std::int64_t position() const { return row_ * matrix_->columns(); }

  std::int64_t drop(const auto& goes) {
    return matrix_->info.type.bytes == 2 ? drop_as<std::uint16_t>(goes) : drop_as<std::uint32_t>(goes);
  }

  template <typename Bits>
  std::int64_t drop_as(const auto& goes) {
    std::int64_t zeros = 0;
    std::byte* element = matrix_->row(row_).data();
    int column = 0;
    for (const Key key : keys_) {
      const bool dropped = goes(column++);
      Bits bits = 0;
      std::memcpy(&bits, element, sizeof(bits));
      bits *= static_cast<Bits>(!dropped);  // A branch here would be unpredictable.
      std::memcpy(element, &bits, sizeof(bits));
      element += sizeof(bits);
      zeros += static_cast<int>(dropped) | static_cast<int>(key == 0);
    }
    return zeros;
  }

  StoredMatrix* matrix_;
  std::int64_t row_;
  std::int64_t end_;
  const Scorer* scorer_;
  std::vector<float> values_;
  std::vector<float> scores_;
  std::vector<Key> keys_;
};

void for_each_slice(StoredMatrix& matrix, const Scorer& scorer, const std::function<void(Slice&)>& body) {
  parallel_for(kSlices, [&](std::int64_t index) {
    Slice slice(matrix, index, scorer);
    body(slice);
  });
}

std::int64_t drop_in_each_row(StoredMatrix& matrix, const Scorer& scorer,
                              const std::function<std::int64_t(Slice&)>& drop) {
  std::atomic<std::int64_t> zeros = 0;
  for_each_slice(matrix, scorer, [&](Slice& slice) {
    while (slice.next()) zeros += drop(slice);
  });
  return zeros;
}

Rank cut_of_row(const Slice& slice, std::int64_t count) {
  Histogram histogram{};
  slice.count(histogram);
  return find_cut(count, histogram, [&](int bucket, std::int64_t size) {
    std::vector<Rank> ranks;
    ranks.reserve(size);
    slice.gather(bucket, ranks);
    return ranks;
  });
}

Rank cut_of_matrix(StoredMatrix& matrix, const Scorer& scorer, std::int64_t count) {
  std::mutex mutex;
  Histogram histogram{};
  for_each_slice(matrix, scorer, [&](Slice& slice) {
    Histogram own{};
    while (slice.next()) slice.count(own);
    const std::scoped_lock lock(mutex);
    std::ranges::transform(own, histogram, histogram.begin(), std::plus{});
  });
  return find_cut(count, histogram, [&](int bucket, std::int64_t size) {
    std::vector<Rank> ranks;
    ranks.reserve(size);
    for_each_slice(matrix, scorer, [&](Slice& slice) {
      std::vector<Rank> own;
      while (slice.next()) slice.gather(bucket, own);
      const std::scoped_lock lock(mutex);
      ranks.insert(ranks.end(), own.begin(), own.end());
    });
    return ranks;
  });
}

enum class Within : std::uint8_t { kRow, kMatrix };

std::int64_t drop_least(StoredMatrix& matrix, const Scorer& scorer, Within within, Sparsity sparsity) {
  if (const Pattern* pattern = std::get_if<Pattern>(&sparsity)) {
    return drop_in_each_row(matrix, scorer, [&](Slice& slice) { return slice.drop_outranked(*pattern); });
  }
  if (within == Within::kRow) {
    const std::int64_t count = share_of(matrix.columns(), std::get<double>(sparsity));
    return drop_in_each_row(matrix, scorer, [&](Slice& slice) { return slice.drop_below(cut_of_row(slice, count)); });
  }
  const Rank cut = cut_of_matrix(matrix, scorer, share_of(matrix.info.elements(), std::get<double>(sparsity)));
  return drop_in_each_row(matrix, scorer, [&](Slice& slice) { return slice.drop_below(cut); });
}

// One over the sum of magnitudes of each row and each column, or 0 for an empty one.
struct Reciprocals {
  std::vector<double> rows;
  std::vector<double> columns;
};

Reciprocals reciprocal_sums(StoredMatrix& matrix) {
  Reciprocals sums{.rows = std::vector<double>(matrix.rows()), .columns = std::vector<double>(matrix.columns())};
  std::vector<std::vector<double>> columns(kSlices, sums.columns);
  parallel_for(kSlices, [&](std::int64_t index) {
    const Scorer add = [&](std::int64_t row, std::span<float> magnitudes) {
      sums.rows[row] = std::reduce(magnitudes.begin(), magnitudes.end(), 0.0, std::plus<double>{});
      std::ranges::transform(columns[index], magnitudes, columns[index].begin(), std::plus{});
    };
    for (Slice slice(matrix, index, add); slice.next();) {
    }
  });
  for (const std::vector<double>& part : columns) {
    std::ranges::transform(sums.columns, part, sums.columns.begin(), std::plus{});
  }
  const auto reciprocal = [](double sum) { return sum > 0 ? 1 / sum : 0; };
  std::ranges::transform(sums.rows, sums.rows.begin(), reciprocal);
  std::ranges::transform(sums.columns, sums.columns.begin(), reciprocal);
  return sums;
}

}  // namespace

std::int64_t prune_by_magnitude(StoredMatrix& matrix, Sparsity sparsity) {
  return drop_least(matrix, [](std::int64_t, std::span<float>) {}, Within::kMatrix, sparsity);
}

std::int64_t prune_by_wanda(StoredMatrix& matrix, std::span<const double> input_squares, Sparsity sparsity) {
  std::vector<float> norms(input_squares.size());
  std::ranges::transform(input_squares, norms.begin(), [](double sum) { return static_cast<float>(std::sqrt(sum)); });
  const Scorer scorer = [&](std::int64_t /*row*/, std::span<float> magnitudes) {
    std::ranges::transform(magnitudes, norms, magnitudes.begin(), std::multiplies{});
  };
  return drop_least(matrix, scorer, Within::kRow, sparsity);
}

std::int64_t prune_by_ria(StoredMatrix& matrix, std::span<const double> input_squares, Sparsity sparsity) {
  const Reciprocals shares = reciprocal_sums(matrix);
  std::vector<double> roots(input_squares.size());
  std::ranges::transform(input_squares, roots.begin(), [](double sum) { return std::sqrt(std::sqrt(sum)); });
  const Scorer scorer = [&](std::int64_t row, std::span<float> magnitudes) {
    for (std::size_t i = 0; i < magnitudes.size(); ++i) {
      magnitudes[i] = static_cast<float>(magnitudes[i] * (shares.rows[row] + shares.columns[i]) * roots[i]);
    }
  };
  return drop_least(matrix, scorer, Within::kMatrix, sparsity);
}

}  // namespace halfweight
