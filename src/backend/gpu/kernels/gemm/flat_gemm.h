#pragma once

#include <array>

#include "backend/gpu/kernels/common/step_tables.h"
#include "backend/gpu/kernels/gemm/packed_matrix.h"
#include "backend/gpu/kernels/gemm/partial_sums.h"

namespace halfweight::gpu {

/// Whether a codec's tiles are so small that four of them should share each copy of x for as long as registers allow.
constexpr bool has_small_tiles(format::Codec codec) { return is_bitmap(codec) || traits_of(codec.values).bits == 4; }

/// What one block of the flat kernel accumulates at once.
struct FlatTile {
  int tokens = 0;
  /// The consumer warpgroups, each of which takes 64 rows of the matrix.
  int groups = 0;
  /// See `StreamK::is_wide`.
  bool is_wide = false;

  /// Whether the tile has too few tokens for tensor cores, and so is multiplied on CUDA cores.
  [[nodiscard]] constexpr bool is_gemv() const { return tokens < 8; }

  [[nodiscard]] constexpr bool makes(const StreamK& schedule) const {
    return schedule.is_wide == is_wide && schedule.chunk_tokens == tokens &&
           schedule.band_rows == groups * format::kTileRows;
  }

  /// Whether Hopper's or Ampere's set has this kernel for the codec. 2:4 operands need tensor cores, and a three-layer
  /// tile room in shared memory. Quantized codecs do without the kernels that gain least, to keep the build short.
  [[nodiscard]] constexpr bool suits(format::Codec codec, KernelSet set) const {
    // In 99 KB, only a bitmap's tiles beside a narrow x leave room for several items of four.
    if (set == KernelSet::kAmpere)
      return !is_gemv() && tokens <= 64 && groups == (has_small_tiles(codec) && tokens <= 16 ? 4 : 2);
    if (groups == 2 && tokens < 32) return tokens == 16 && codec.values == format::ValueCode::kInt4;
    if (is_quantized(codec)) {
      if (groups == 2) return tokens != 96;
      return !is_gemv() && tokens <= (has_small_tiles(codec) ? 64 : 16);
    }
    if (is_gemv()) return !has_slots(codec);
    if (groups == 2 || tokens <= 64) return true;
    return is_bitmap(codec) || codec.mask == format::Mask::kTwoFour;
  }
};

/// By rising tokens. With more tokens than the last, Hopper takes the kernel of wide_gemm.h.
// clang-format off
inline constexpr auto kFlatTiles = std::to_array<FlatTile>({
    {1, 4}, {2, 4}, {4, 4}, {8, 4}, {8, 2}, {16, 4}, {16, 2}, {32, 4}, {32, 2}, {64, 4}, {64, 2},
    {96, 4}, {96, 2}, {128, 4}, {128, 2}});
// clang-format on

inline constexpr FlatTile kPersistentTile{.tokens = kMaxPersistentRows, .groups = 4};
/// The portable kernel has one tile, and runs this many blocks on an SM.
inline constexpr FlatTile kPortableTile{.tokens = 8, .groups = 1};
inline constexpr int kPortableBlocks = 6;

/// Whether the codec has a GEMV beside the flat GEMM.
bool has_gemv(const DeviceInfo& device, format::Codec codec);

/// Chooses a GEMM's tile, of at least `least_tokens` tokens: 1 allows a GEMV, and 8 is the narrowest on tensor cores.
FlatTile choose_tile(const DeviceInfo& device, const MatrixShape& matrix, int tokens, int least_tokens);
StreamK schedule_flat(const DeviceInfo& device, const MatrixShape& matrix, int tokens, FlatTile tile);
/// Whether the epilogue is faster fused into the flat kernel than as a second kernel.
bool fuses_epilogue(const StreamK& schedule);

struct FlatProblem {
  /// [token][pitch].
  const Half* x = nullptr;
  int tokens = 0;
  StreamK schedule;
  /// Without an epilogue, room for `schedule.floats()` partial sums.
  float* partials = nullptr;
  /// With one, `mailboxes` must have `schedule.mailbox_floats()` floats from `make_mailboxes`.
  Epilogue epilogue;
  float* mailboxes = nullptr;
};

/// Multiplies by the matrix, decoding it on the way.
void launch_flat(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream);
template <KernelSet, format::Codec>
void launch_flat(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream);
void launch_wide(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream);
void launch_portable_flat(const PackedMatrix& matrix, const FlatProblem& problem, Stream stream);

/// Unpacks `rows` rows of the matrix into `out`, as [row][pitch] with arbitrary padding. `first_row` starts a tile.
void launch_expand(const PackedMatrix& matrix, int first_row, int rows, Half* out, Stream stream);

namespace flat {

/// A box is what one bulk copy brings of x: 64 columns, for a whole number of groups of eight swizzled rows.
constexpr int box_rows(int tokens) { return round_up(tokens, 8); }

/// The flat kernel's arguments, except for x.
struct Work {
  TileView matrix;
  StreamK schedule;
  /// If it has no output, the result is left in `partials`.
  Epilogue epilogue;
  float* partials;
  float* mailboxes;
  /// The pitch of the result, which has a value for each row of the matrix.
  int pitch;
  int tokens;
  /// The ring's stages, and the shared memory for their tiles.
  int stages;
  int pool_bytes;
  /// In the persistent kernel, the lowest bit of each sum that goes to `partials` or `mailboxes`.
  std::uint32_t tag;
};

/// Fills in all but the ring, which the kernel's launch sizes.
Work work_for(const PackedMatrix& matrix, const FlatProblem& problem);

}  // namespace flat

}  // namespace halfweight::gpu
