// The portable norm: a block takes a token. With many tokens each thread takes more channels, for more loads in flight.
#define HALFWEIGHT_PORTABLE

#include "backend/gpu/kernels/norm/normalize.cuh"

namespace halfweight::gpu {
namespace {

template <int Quads>
constexpr int kMaxThreads = Quads == 1 ? kWarpSize * kWarpSize : 512;
static_assert(kMaxHiddenSize <= 4 * 8 * kMaxThreads<8>);

template <int Quads>
__global__ void __launch_bounds__(kMaxThreads<Quads>, 1) norm_in_block(const NormArguments args) {
  __shared__ BlockSums sums;
  release_next_kernel();
  normalize<false, Quads>(args, static_cast<int>(blockIdx.x), 4 * static_cast<int>(threadIdx.x), sums,
                          [] { await_inputs(); });
}

/// Returns false if a block cannot have that many threads.
template <int Quads>
bool try_launch(const NormArguments& args, int tokens, Stream stream) {
  const int threads = round_up(ceil_div(pitch_of(args.hidden_size), 4 * Quads), kWarpSize);
  if (threads > kMaxThreads<Quads>) return false;
  launch<norm_in_block<Quads>>({.blocks = dim3(tokens), .threads = threads}, stream, args);
  return true;
}

}  // namespace

template <>
void launch_norm<kKernelSet>(const NormArguments& args, int tokens, Stream stream) {
  if (!has_many_rows(stream.device(), tokens) && try_launch<1>(args, tokens, stream)) return;
  if (!try_launch<4>(args, tokens, stream)) try_launch<8>(args, tokens, stream);
}

}  // namespace halfweight::gpu
