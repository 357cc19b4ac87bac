// The kernels around a mixture's grouped GEMMs: they choose each token's experts, sort the choices by expert, and add
// up the experts' outputs. The host never learns the choices, so a step can be replayed as a graph.
//
// A token has a slot for each expert that it chooses, in the order of falling logits. Each choice becomes one row of
// the grouped GEMMs. The rows are sorted by expert, and then by token, and each expert's rows are cut into chunks.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/gpu/kernels/common/step_tables.h"
#include "backend/gpu/kernels/gemm/packed_matrix.h"
#include "backend/gpu/kernels/norm/norm.h"

namespace halfweight::gpu {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxChosen = 32;
/// What a token chooses if it only pads the batch. Such a choice gets no row.
inline constexpr std::uint16_t kNoExpert = 0xFFFF;
/// Choices are loaded this many at a time, so their array is padded to a multiple of it.
inline constexpr int kChoicesAtOnce = 8;

/// A chunk of more rows than this is multiplied in steps of this many.
inline constexpr int kChunkStep = 32;

/// Consecutive rows that one expert multiplies at once.
struct alignas(8) Chunk {
  int first_row;
  std::int16_t expert;
  std::int16_t rows;
};

/// A row's output, times `weight`, is one term of its token's sum. The terms are numbered as [slot][token].
struct alignas(8) Term {
  int index;
  float weight;
};

/// One layer's routing, in device memory.
struct Routing {
  /// [token][slot]: each choice's expert, its weight, and its row or -1.
  std::uint16_t* experts = nullptr;
  float* weights = nullptr;
  int* rows = nullptr;
  /// For each row.
  Term* terms = nullptr;
  /// Where each expert's rows start, and then where the last one's end.
  int* first_rows = nullptr;
  Chunk* chunks = nullptr;
  int* chunk_count = nullptr;
};

struct RoutingShape {
  int tokens = 0;
  int experts = 0;
  int chosen = 0;
  /// The most rows in a chunk.
  int chunk_rows = 0;

  [[nodiscard]] HALFWEIGHT_SHARED int choices() const { return tokens * chosen; }
  /// An expert has no more chunks than its rows need.
  [[nodiscard]] int most_chunks() const { return std::min(choices(), experts + (choices() / chunk_rows)); }
};

/// The most choices that a `Handover` takes.
inline constexpr int kInboxWords = 256;

/// The mailboxes through which `launch_norm_and_choose` starts the kernel of fused_experts.h, which gets the choices
/// about a microsecond sooner that way than by awaiting the end of the routing.
struct Handover {
  /// [block][`kInboxWords`]: a copy of `Routing::experts` for each block of that kernel, which empties its own.
  std::uint32_t* inboxes = nullptr;
  int blocks = 0;
  /// [choice][pitch]: where that kernel's blocks send each other their activations. The routing empties it.
  Half* activations = nullptr;
  int pitch = 0;
};

struct RouteArguments {
  RoutingShape shape;
  /// The result of the router's GEMM.
  PartialSums logits;
  /// Whether the softmax that gives the weights is over all experts, and not only over the chosen ones.
  bool softmax_of_all = false;
  /// The step's rows, which tell the tokens that only pad it. It may be null if there are none.
  const TokenRow* step_rows = nullptr;
  Routing routing;
  /// A single token can do without the sort: its rows are then its slots, and `Routing::first_rows` is not written.
  bool sorts = false;
  /// The tokens, as [token][pitch], and where the sort copies each to its rows, if anywhere.
  const Half* x = nullptr;
  int pitch = 0;
  Half* gathered = nullptr;
  /// If it has inboxes, only the routing's experts and weights are written.
  Handover handover;
};

/// Writes each token's experts and weights.
void launch_choose(const RouteArguments& args, Stream stream);
/// Fills in the rest of the routing, and gathers the rows.
void launch_sort(const RouteArguments& args, Stream stream);

/// A router is packed in this codec, whose tiles are the tensor cores' operands as they lie.
inline constexpr format::Codec kRouterCodec{format::Mask::kDense, format::ValueCode::kBits16};
/// `launch_norm_and_choose` has this many blocks for a token, each with up to this many columns of the router's tiles.
inline constexpr int kRouterBlocks = 8;
inline constexpr int kMaxRouterColumns = 4;
/// The most tiles of such a block, which holds them in shared memory.
inline constexpr int kMaxRouterTiles = 8;

/// Whether `launch_norm_and_choose` takes such a step, and is faster than its three parts.
bool can_norm_and_choose(const DeviceInfo& device, const MatrixShape& router, int tokens);
/// Does the norm, multiplies its output by the router, and then does what `launch_choose` does. Of `route.logits` it
/// takes only the bias.
void launch_norm_and_choose(const NormArguments& norm, const PackedMatrix& router, const RouteArguments& route,
                            Stream stream);
template <KernelSet>
void launch_norm_and_choose(const NormArguments& norm, const PackedMatrix& router, const RouteArguments& route,
                            Stream stream);

/// out[token] = the weighted sum of the token's rows, slot by slot.
struct CombineArguments {
  RoutingShape shape;
  Routing routing;
  /// [row][pitch].
  const Half* rows = nullptr;
  int pitch = 0;
  DType dtype = DType::kBFloat16;
  /// [token][pitch], in float32 or, if `rounds`, in bfloat16.
  float* out = nullptr;
  bool rounds = false;
};

void launch_combine(const CombineArguments& args, Stream stream);

}  // namespace halfweight::gpu
