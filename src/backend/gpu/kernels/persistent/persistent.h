// One Hopper kernel runs a list of tasks, each a GEMM with the norm or attention before it. exec/fuse.h makes the list.
#pragma once

#include <array>
#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/gemm/flat_gemm.h"
#include "backend/gpu/kernels/norm/norm.h"

namespace halfweight::gpu::persistent {

/// A norm is shared out among the blocks' prologue warps in parts of this many channels, four for each lane.
inline constexpr int kPartChannels = 32 * 4;
inline constexpr int kPrologueWarps = 4;
inline constexpr int kLineFloats = kLineBytes / sizeof(float);

/// Whether the persistent kernel decodes the codec. Tiles with slots need more shared memory than attention leaves.
constexpr bool decodes(format::Codec codec) { return !has_slots(codec); }

/// With more tokens, fetching x one column at a time for a matrix with a column order would hold up the GEMM.
inline constexpr int kMaxReorderedTokens = 2;

/// What makes a task's input. With no prologue, the previous task's epilogue does, or a kernel before this one.
enum class Prologue : std::uint8_t { kNone, kNorm, kAttention };

struct Task {
  Task() : norm() {}

  flat::Work gemm{};
  /// An index into `format::kCodecs`.
  std::uint8_t codec = 0;
  Prologue prologue = Prologue::kNone;
  /// If set, the norm leaves out each token's scale, which is slow to agree on, and the GEMM's sums get it instead.
  bool defers_scale = false;
  /// The prologue's work is `across` x `down` pieces: parts x tokens, or teams x decode items.
  int across = 0;
  int down = 0;
  int columns = 0;
  /// [token][column]. In all but the first task it starts as empty mailboxes, which the prologue or the last epilogue
  /// fills. It cannot look empty once written: weights are finite, and a conversion gives a NaN without a sign.
  const Half* x = nullptr;
  /// See `PackedMatrix::column_order`. Null for the natural order.
  const std::int32_t* column_order = nullptr;
  /// Null, or where to note the times at which the prologue and the GEMM can begin.
  std::uint64_t* prologue_stamp = nullptr;
  std::uint64_t* gemm_stamp = nullptr;
  /// For a norm, empty mailboxes: [first sum, squares][part][token], with a cache line for each part.
  float* sums = nullptr;
  union {
    NormArguments norm;
    AttentionArguments attention;
  };

  [[nodiscard]] int sum_floats() const { return prologue == Prologue::kNorm ? 2 * across * kLineFloats : 0; }
};

/// A kernel's parameters hold up to 32,764 bytes.
inline constexpr int kMaxTasks = 32700 / sizeof(Task) / 4 * 4;

/// Whether attention can be a prologue. The kernel has only the unified softmax, which needs a 16-bit cache. Norms that
/// span heads need a kernel of their own first.
constexpr bool attends(CacheType cache, bool unified_softmax, bool norms_span_heads) {
  return cache == CacheType::kHalf && unified_softmax && !norms_span_heads;
}

/// How a block's requests for tiles are spread over time; see tiles.cuh and prefetch.cuh.
struct Pacing {
  /// The most items that are on their way from memory into the ring.
  int items_in_flight = 0;
  /// The most items that wait in L2 for room in the ring; up to 8.
  int items_prefetched = 0;
  /// The SM's cycles from one prefetch to the next.
  std::uint32_t item_cycles = 0;
  /// If not 0, a warp of its own prefetches up to this many items ahead of the ring, and one warp fewer fetches x.
  int items_ahead = 0;
  /// The time that a byte takes in that warp's schedule.
  float byte_nanoseconds = 0;
};

struct Arguments {
  std::array<Task, kMaxTasks> tasks;
  int count = 0;
  Pacing pacing;
};

/// The kernel for a 16-bit type and a padded head size `D`, which is 64 or 128.
template <DType T, int D>
struct Kernel {
  static bool takes(const DeviceInfo& device, const PackedMatrix& matrix);
  static void launch(Arguments& args, int mean_tile, Stream stream);
};

/// The instance of `Kernel` that suits one model.
struct ModelKernel {
  HeadShape heads;
  DType dtype = DType::kBFloat16;
  int hidden_size = 0;

  [[nodiscard]] int norm_parts() const { return ceil_div(pitch_of(hidden_size), kPartChannels); }
  /// Whether the build has such a kernel for the GPU. Call the functions below only if so.
  [[nodiscard]] bool exists(const DeviceInfo& device) const;
  /// Why the kernel cannot start on the SMs that the stream may use, or nothing if it can.
  [[nodiscard]] std::string obstacle(Stream stream) const;
  /// Whether the kernel decodes the matrix's codec, and has room for its largest tiles.
  [[nodiscard]] bool takes(const DeviceInfo& device, const PackedMatrix& matrix) const;
  /// All tasks share one ring, which this sizes for tiles of `mean_tile` bytes.
  void launch(Arguments& args, int mean_tile, Stream stream) const;
};

}  // namespace halfweight::gpu::persistent
