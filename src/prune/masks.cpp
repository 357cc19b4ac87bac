#include "prune/masks.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/parallel.h"

namespace halfweight {
namespace {

// Orders weights as their scores do. Only a weight that is already zero has the key 0.
using Key = std::uint32_t;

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
  Group(StoredMatrix& matrix, std::int64_t first_row, std::int64_t rows, std::span<const float> column_factors)
      : matrix_(&matrix),
        first_row_(first_row),
        end_row_(first_row + rows),
        factors_(column_factors),
        values_(matrix.columns()),
        keys_(matrix.columns()) {}

  std::int64_t prune(double sparsity) {
    const Cut cut = find_cut(share_of((end_row_ - first_row_) * matrix_->columns(), sparsity));
    return matrix_->info.type.bytes == 2 ? apply<std::uint16_t>(cut) : apply<std::uint32_t>(cut);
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
    std::ranges::transform(values_, factors_, keys_.begin(), [](float value, float factor) {
      return std::bit_cast<Key>(std::abs(value) * factor) + Key{value != 0};
    });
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

  template <typename Bits>
  std::int64_t apply(Cut cut) {
    std::int64_t zeros = 0;
    for (std::int64_t row = first_row_; row < end_row_; ++row) {
      std::byte* element = stored(row).data();
      for (const Key key : keys(row)) {
        bool dropped = key < cut.key;
        if (key == cut.key) dropped = cut.ties-- > 0;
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
  std::span<const float> factors_;
  std::vector<float> values_;
  std::vector<Key> keys_;
  std::int64_t scored_row_ = -1;
};

}  // namespace

std::int64_t prune_by_magnitude(std::span<StoredMatrix> matrices, double sparsity) {
  std::atomic<std::int64_t> zeros = 0;
  parallel_for(std::ssize(matrices), [&](std::int64_t i) {
    const std::vector<float> ones(matrices[i].columns(), 1);
    zeros += Group(matrices[i], 0, matrices[i].rows(), ones).prune(sparsity);
  });
  return zeros;
}

std::int64_t prune_by_wanda(StoredMatrix& matrix, std::span<const double> input_squares, double sparsity) {
  std::vector<float> norms(input_squares.size());
  std::ranges::transform(input_squares, norms.begin(), [](double sum) { return static_cast<float>(std::sqrt(sum)); });
  std::atomic<std::int64_t> zeros = 0;
  parallel_for(matrix.rows(), [&](std::int64_t row) { zeros += Group(matrix, row, 1, norms).prune(sparsity); });
  return zeros;
}

}  // namespace halfweight
