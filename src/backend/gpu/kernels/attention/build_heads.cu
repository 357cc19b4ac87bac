// The kernels that come between the qkv GEMM and attention. Every kernel set uses these same ones.
//
// `build_heads` makes the heads of rows for a later kernel: keys and values join the cache, and queries go to scratch.
// For a prompt it is bound by reading the GEMM's sums, so a warp works out RoPE once and then takes many heads, with
// several in flight. It holds whole heads, so it never waits for another warp.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/attention/head_math.cuh"
#include "backend/gpu/kernels/attention/row_sums.cuh"
#include "backend/gpu/kernels/gemm/reduce.cuh"

namespace halfweight::gpu {
namespace {

/// With three, the blocks of 1024 rows all fit an H100 at once, and share out Llama's 12 batches evenly.
constexpr int kWarps = 3;
constexpr int kThreads = kWarps * kWarpSize;

struct Arguments : AttentionArguments {
  /// Whether the launch is for the rows that take prefill attention, or for those that take decode attention.
  bool prefills;

  [[nodiscard]] __device__ bool takes(const TokenRow& token) const {
    return prefills ? token.prefills() : token.kind == RowKind::kDecode;
  }
};

/// A block takes the keys or the queries of one row.
__global__ void __launch_bounds__(kThreads) find_span_scales(const __grid_constant__ Arguments args) {
  constexpr int kAtOnce = 4;
  __shared__ float totals[kWarps];
  release_next_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  if (!args.takes(args.tables.rows[row])) return;
  const bool query = blockIdx.y == 1;
  const int first = first_output(args.shape, query ? kQueryVector : kKeyVector, 0);
  const int channels = (query ? args.shape.heads : args.shape.kv_heads) * args.shape.head_dim;
  await_inputs();
  float squares = 0;
  for (int from = 4 * static_cast<int>(threadIdx.x); from < channels; from += 4 * kThreads * kAtOnce) {
    Reduction<float4, kAtOnce, 4> reduction;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int channel = from + (4 * kThreads * i);
      if (channel < channels) reduction.locate(i, args.qkv, row, first + channel);
    }
    reduction.add_up(args.qkv);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float4 x = reduction[i];
      squares += (x.x * x.x) + (x.y * x.y);
      if (from + (4 * kThreads * i) + 2 < channels) squares += (x.z * x.z) + (x.w * x.w);
    }
  }
  totals[warp_index()] = warp_total(squares);
  __syncthreads();
  static_assert(kWarps == 3);
  if (threadIdx.x > 0) return;
  *span_scale(args, row, query) = norm_scale(args, query, totals[0] + totals[1] + totals[2], channels);
}

/// How a warp holds a batch of heads of up to `D` channels. A lane has `Runs` runs of `Width` consecutive channels, and
/// loads `Depth` partial sums of each at once.
template <int D, int Width, int Runs, int Depth>
struct Holding {
  static constexpr int kChannels = D;
  static constexpr int kWidth = Width;
  static constexpr int kRuns = Runs;
  static constexpr int kDepth = Depth;
  /// The lanes that share a head, and the runs that each has of it.
  static constexpr int kLanes = D / Width < kWarpSize ? D / Width : kWarpSize;
  static constexpr int kHeadRuns = D / Width / kLanes;
  static constexpr int kLaneHeads = Runs / kHeadRuns;
  static constexpr int kHeadsAcross = kWarpSize / kLanes;
  static constexpr int kBatchHeads = kLaneHeads * kHeadsAcross;
  /// Lanes hand each other RoPE's partners through this. The padding puts neighboring heads in different banks.
  using Exchange = float[kBatchHeads][D + 16];

  /// The index in the batch of one of this lane's heads.
  static __device__ int head(int own) { return (own * kHeadsAcross) + (lane_index() / kLanes); }
  static __device__ int first_channel(int run) {
    return ((run % kHeadRuns * kLanes) + (lane_index() % kLanes)) * Width;
  }
  /// A channel's place in the exchange, where the lanes' runs lie side by side.
  static __device__ int place(unsigned channel) { return (channel % Width * (D / Width)) + (channel / Width); }
  /// Keys come first, then values, then queries.
  static HALFWEIGHT_SHARED int batches(const HeadShape& shape) {
    return (2 * ceil_div(shape.kv_heads, +kBatchHeads)) + ceil_div(shape.heads, +kBatchHeads);
  }
};

/// One warp's work on the heads of a row. Where a batch has room for more heads than are left, the last is repeated.
template <typename Held>
class RowBuilder {
 public:
  __device__ __forceinline__ RowBuilder(const Arguments& args, int row, const TokenRow& token,
                                        typename Held::Exchange& exchange)
      : args_(args),
        row_(row),
        token_(token),
        page_(page_at(args.tables, token, token.position / kPageTokens)),
        exchange_(exchange) {
#pragma unroll
    for (int run = 0; run < Held::kHeadRuns; ++run) {
      find_turns<kWidth>(args, Held::first_channel(run), token.position, turns_[run]);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) turns_[run][i].partner = Held::place(turns_[run][i].partner);
    }
  }

  __device__ __forceinline__ void build(int batch, const RowSums& sums) {
    const HeadShape& shape = args_.shape;
    const int kv_batches = ceil_div(shape.kv_heads, +Held::kBatchHeads);
    const int kind = (batch >= kv_batches ? 1 : 0) + (batch >= 2 * kv_batches ? 1 : 0);
    const int last_head = (kind == kQueryVector ? shape.heads : shape.kv_heads) - 1;
    int outputs[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      heads_[run] =
          min(((batch - (kind * kv_batches)) * Held::kBatchHeads) + Held::head(run / Held::kHeadRuns), last_head);
      outputs[run] = first_output(shape, kind, heads_[run]) + min(Held::first_channel(run), shape.head_dim - kWidth);
    }
    sums.add_up<Held::kDepth>(outputs, x_);
    if (shape.head_dim < Held::kChannels) {
      for_each([&](int run, int /*i*/, float& x) { x = Held::first_channel(run) < shape.head_dim ? x : 0; });
    }
    if (kind != kValueVector) normalize(kind == kQueryVector);
    if (kind == kQueryVector) rotate<true>();
    if (kind == kKeyVector) rotate<false>();
    if (kind == kKeyVector && offsets_keys(args_)) {
      for_each([&](int run, int i, float& x) {
        if (Held::first_channel(run) < shape.head_dim)
          x -= key_offset(args_, heads_[run], Held::first_channel(run) + i);
      });
    }
    if (kind != kQueryVector && args_.cache_type == CacheType::kFp8) return store_levels(kind);
    store_halves(kind);
  }

 private:
  static constexpr int kWidth = Held::kWidth;
  static constexpr int kRuns = Held::kRuns;
  static constexpr int kRunPairs = kWidth / 2;

  template <typename Body>
  __device__ __forceinline__ void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < kRuns * kWidth; ++i) body(i / kWidth, i % kWidth, x_[i / kWidth][i % kWidth]);
  }

  /// The weights of a `head_norm` are in the turns.
  __device__ __forceinline__ void normalize(bool query) {
    const int dim = args_.shape.head_dim;
    if (args_.norms_span_heads) {
      for_each([&](int run, int i, float& x) {
        x *= span_factor(args_, row_, query, heads_[run], min(Held::first_channel(run), dim - kWidth) + i);
      });
    } else if (head_norm(args_, query) != nullptr) {
      float scales[Held::kLaneHeads] = {};
      for_each([&](int run, int /*i*/, float& x) { scales[run / Held::kHeadRuns] += x * x; });
#pragma unroll
      for (int i = 0; i < Held::kLaneHeads; ++i) {
        scales[i] = norm_scale(args_, query, lanes_total<1, Held::kLanes>(scales[i]), dim);
      }
      for_each([&](int run, int /*i*/, float& x) { x *= scales[run / Held::kHeadRuns]; });
    }
  }

  template <bool Query>
  __device__ __forceinline__ void rotate() {
    sync_warp();
    for_each([&](int run, int i, float& x) {
      const int place = Held::place(Held::first_channel(run)) + Held::place(i);
      exchange_[Held::head(run / Held::kHeadRuns)][place] = x;
    });
    sync_warp();
    for_each([&](int run, int i, float& x) {
      const Turn& turn = turns_[run % Held::kHeadRuns][i];
      x = turn.apply(Query, x, exchange_[Held::head(run / Held::kHeadRuns)][turn.partner]);
    });
  }

  template <DType T>
  __device__ __forceinline__ void round_as(u32 (&pairs)[kRuns * kRunPairs]) const {
#pragma unroll
    for (int i = 0; i < kRuns * kRunPairs; ++i) {
      pairs[i] = pack_halves(x_[i / kRunPairs][i % kRunPairs * 2], x_[i / kRunPairs][(i % kRunPairs * 2) + 1], T);
    }
  }
  __device__ __forceinline__ void round(u32 (&pairs)[kRuns * kRunPairs]) const {
    if (args_.dtype == DType::kBFloat16) return round_as<DType::kBFloat16>(pairs);
    round_as<DType::kFloat16>(pairs);
  }

  __device__ __forceinline__ void store_halves(int kind) const {
    u32 pairs[kRuns * kRunPairs];
    round(pairs);
    const KvCache<CacheType::kHalf> cache(args_);
    const bool query = kind == kQueryVector;
    Half* first = query ? args_.query(row_, 0) : cache.vector(cache.head_page(page_, 0), kind, token_.position);
    const int head_stride = cache.pitch() * (query ? 1 : CacheLayout::kHeadPageRows);
    const auto store = [&](bool zeros) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (Held::first_channel(run) >= cache.pitch()) continue;
        Half* const to = first + ((heads_[run] * head_stride) + Held::first_channel(run));
        if constexpr (kWidth == 4) {
          *reinterpret_cast<uint2*>(to) = zeros ? uint2{0, 0} : uint2{pairs[2 * run], pairs[(2 * run) + 1]};
        } else {
          *reinterpret_cast<u32*>(to) = zeros ? 0 : pairs[run];
        }
      }
    };
    store(false);
    if (kind != kValueVector || token_.kind != RowKind::kLastOfPrefill) return;
    // The rest of a segment's last page may hold anything, and a weight of zero would not cancel a NaN.
#pragma unroll 1
    for (int later = token_.position + 1; later % kPageTokens != 0; ++later) {
      first += cache.pitch();
      store(true);
    }
  }

  __device__ __forceinline__ void store_levels(int kind) const {
    constexpr int kHeadPairs = Held::kHeadRuns * kRunPairs;
    u32 pairs[kRuns * kRunPairs];
    round(pairs);
    const KvCache<CacheType::kFp8> cache(args_);
#pragma unroll
    for (int own = 0; own < Held::kLaneHeads; ++own) {
      u32* const levels = &pairs[own * kHeadPairs];
      const format::CacheScale scale = to_levels<Held::kLanes, kHeadPairs>(levels, args_.dtype);
      const int head_page = cache.head_page(page_, heads_[own * Held::kHeadRuns]);
      if (lane_index() % Held::kLanes == 0) *cache.scale(head_page, kind, token_.position) = scale.code;
#pragma unroll
      for (int run = 0; run < Held::kHeadRuns; ++run) {
        if (Held::first_channel(run) >= cache.pitch()) continue;
        std::uint8_t* const to = cache.vector(head_page, kind, token_.position) + Held::first_channel(run);
        if constexpr (kWidth == 4) {
          *reinterpret_cast<u32*>(to) = levels[2 * run] | (levels[(2 * run) + 1] << 16U);
        } else {
          *reinterpret_cast<std::uint16_t*>(to) = levels[run];
        }
      }
    }
  }

  const Arguments& args_;
  int row_;
  TokenRow token_;
  int page_;
  typename Held::Exchange& exchange_;
  Turn turns_[Held::kHeadRuns][kWidth];
  /// The batch in hand: each run's head and channels.
  int heads_[kRuns];
  float x_[kRuns][kWidth];
};

/// The blocks of a row share out its batches of heads, a warp at a time.
template <typename Held>
__global__ void __launch_bounds__(kThreads) build_heads(const __grid_constant__ Arguments args) {
  extern __shared__ std::uint64_t table[];
  __shared__ typename Held::Exchange exchanges[kWarps];
  release_next_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  const TokenRow token = args.tables.rows[row];
  if (!args.takes(token)) return;
  RowBuilder<Held> builder(args, row, token, exchanges[warp_index()]);
  const RowSums sums(args, row, reinterpret_cast<Terms*>(table));
  await_inputs();
#pragma unroll 1
  for (int batch = (kWarps * static_cast<int>(blockIdx.y)) + warp_index(); batch < Held::batches(args.shape);
       batch += kWarps * static_cast<int>(gridDim.y)) {
    builder.build(batch, sums);
  }
}

/// A warp gets more than one batch only if there are this many warps for each SM without that.
constexpr int kBusyWarps = 14;

template <typename Held>
void launch_builders(const Arguments& args, int rows, Stream stream) {
  const int wanted = ceil_div(kBusyWarps * stream.device().multiprocessors, kWarps * rows);
  const int blocks = std::min(wanted, ceil_div(Held::batches(args.shape), kWarps));
  launch<build_heads<Held>>(
      {.blocks = dim3(rows, blocks), .threads = kThreads, .shared_bytes = sizeof(Terms) * RowSums::entries(args.shape)},
      stream, args);
}

}  // namespace

void launch_span_scales(const AttentionArguments& args, int rows, bool prefills, Stream stream) {
  if (!args.norms_span_heads) return;
  launch<find_span_scales>({.blocks = dim3(rows, 2), .threads = kThreads}, stream, Arguments{args, prefills});
}

void launch_build_heads(const AttentionArguments& args, int rows, bool prefills, Stream stream) {
  launch_span_scales(args, rows, prefills, stream);
  // A GEMM of few rows leaves many partial sums, and their latency is all that counts.
  constexpr int kFewRows = 64;
  with_head_size(args.shape, [&]<int D>() {
    if (rows <= kFewRows || args.shape.head_dim % 4 != 0) {
      return launch_builders<Holding<D, 2, D / 64, kQkvDepth<D>>>({args, prefills}, rows, stream);
    }
    launch_builders<Holding<D, 4, 4, 1>>({args, prefills}, rows, stream);
  });
}

}  // namespace halfweight::gpu
