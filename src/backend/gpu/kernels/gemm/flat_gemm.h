#pragma once

#include <array>

#include "backend/gpu/kernels/common/step_tables.h"
#include "backend/gpu/kernels/gemm/packed_matrix.h"
#include "backend/gpu/kernels/gemm/partial_sums.h"
#include "backend/gpu/runtime/context.h"

namespace halfweight::gpu {

/// What one block of the flat kernel accumulates at once.
struct FlatTile {
  int tokens = 0;
  /// Warpgroups, of 64 matrix rows each.
  int groups = 0;

  /// Too few tokens for a tensor core's narrow side: the tile is multiplied on CUDA cores.
  [[nodiscard]] constexpr bool is_gemv() const { return tokens < 8; }

  /// Sparse tensor cores outrun L2, unless the blocks of two chunks share each copy of a tile.
  [[nodiscard]] constexpr bool pairs(format::Codec codec) const {
    return codec.mask == format::Mask::kTwoFour && groups == 4 && tokens > 64;
  }

  [[nodiscard]] constexpr bool makes(const StreamK& schedule) const {
    return schedule.chunk_tokens == tokens && schedule.band_rows == groups * format::kTileRows;
  }

  /// Whether a codec has this kernel on a target with tensor cores. Slots are for tensor cores, and a surplus needs
  /// room in shared memory. Quantized codecs do without the kernels that gain least, which keeps the build short.
  [[nodiscard]] constexpr bool suits(format::Codec codec, KernelSet set) const {
    // In 99 KB, only a bitmap's tiles beside a narrow x leave room for several items of four.
    if (set == KernelSet::kAmpere)
      return !is_gemv() && tokens <= 64 && groups == (is_bitmap(codec) && tokens <= 16 ? 4 : 2);
    if (groups == 2 && tokens < 32) return false;
    if (is_quantized(codec)) {
      if (groups == 2) return tokens != 96;
      return !is_gemv() && tokens <= (is_bitmap(codec) ? 64 : 16);
    }
    if (is_gemv()) return !has_slots(codec);
    if (groups == 2 || tokens <= 64) return true;
    return is_bitmap(codec) || codec.mask == format::Mask::kTwoFour;
  }
};

/// By rising tokens. A block's accumulators take at most half of the SM's registers.
// clang-format off
inline constexpr auto kFlatTiles = std::to_array<FlatTile>({
    {1, 4}, {2, 4}, {4, 4}, {8, 4}, {8, 2}, {16, 4}, {16, 2}, {32, 4}, {32, 2}, {64, 4}, {64, 2},
    {96, 4}, {96, 2}, {128, 4}, {128, 2}, {192, 2}, {256, 2}});
// clang-format on

/// The persistent kernel has this one.
inline constexpr FlatTile kPersistentTile{.tokens = kMaxPersistentRows, .groups = 4};
/// The portable kernel has this one, and so many blocks on an SM.
inline constexpr FlatTile kPortableTile{.tokens = 8, .groups = 1};
inline constexpr int kPortableBlocks = 6;

/// Whether the codec has a GEMV beside the flat GEMM.
bool has_gemv(const DeviceInfo& device, format::Codec codec);

/// The tile for a product, with at least `least_tokens` tokens: 1 allows a GEMV, and 8 is the flat GEMM's padding.
FlatTile choose_tile(const DeviceInfo& device, const MatrixShape& matrix, int tokens, int least_tokens);
StreamK schedule_flat(const DeviceInfo& device, const MatrixShape& matrix, int tokens, FlatTile tile);
/// Whether the flat kernel finishes such a product sooner than a second kernel would.
bool fuses_epilogue(const StreamK& schedule);

struct FlatProblem {
  /// [token][pitch].
  const Half* x = nullptr;
  int tokens = 0;
  StreamK schedule;
  /// Either `schedule.floats()` for the partial sums,
  float* partials = nullptr;
  /// or the finished product, and `schedule.mailbox_floats()` from `make_mailboxes`.
  Epilogue epilogue;
  float* mailboxes = nullptr;
};

/// Multiplies by the matrix, decoding it on the way.
void launch_flat(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream);
template <KernelSet, format::Codec>
void launch_flat(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream);
void launch_portable_flat(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream);

/// Unpacks `rows` rows of the matrix into `out`, as [row][pitch] with arbitrary padding. `first_row` starts a tile.
void launch_expand(const PackedMatrix& matrix, int first_row, int rows, Half* out, Stream stream);

namespace flat {

/// A box of x has a whole group of swizzled rows.
constexpr int box_rows(int tokens) { return round_up(tokens, 8); }

/// A product, but for x.
struct Work {
  TileView matrix;
  StreamK schedule;
  /// If it has no output, the result is left in `partials`.
  Epilogue epilogue;
  float* partials;
  float* mailboxes;
  /// Of the matrix's rows.
  int pitch;
  int tokens;
  /// The ring.
  int stages;
  int pool_bytes;
  /// In a chain, the lowest bit of each sum that goes to `partials` or `mailboxes`.
  std::uint32_t tag;
};

/// Leaves the ring to the kernel's launch.
Work work_for(const PackedMatrix& matrix, const FlatProblem& problem);

}  // namespace flat

}  // namespace halfweight::gpu
