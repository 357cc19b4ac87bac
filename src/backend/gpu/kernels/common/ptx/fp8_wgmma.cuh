// Hopper's tensor-core instruction for e4m3 or bfloat16 operands, at the widths of the FP8 GEMM's chunks.
#pragma once

#include "backend/gpu/kernels/common/ptx/wgmma.cuh"

namespace halfweight::gpu {

#define HALFWEIGHT_CHUNK_WGMMA_AS(shape, operands, flag, rest, ...)                                            \
  asm volatile("{.reg .pred p; setp.ne.u32 p," flag ",0; wgmma.mma_async.sync.aligned.m64n" shape " " operands \
               ",p,1,1" rest ";}"                                                                              \
               : __VA_ARGS__                                                                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulates))
#define HALFWEIGHT_CHUNK_WGMMA(n, operands, flag, ...)                                   \
  if constexpr (IsBFloat16) {                                                            \
    HALFWEIGHT_CHUNK_WGMMA_AS(n "k16.f32.bf16.bf16", operands, flag, ",0", __VA_ARGS__); \
  } else {                                                                               \
    HALFWEIGHT_CHUNK_WGMMA_AS(n "k32.f32.e4m3.e4m3", operands, flag, "", __VA_ARGS__);   \
  }

/// d (64 x N) = a b, plus d unless `accumulates` is 0. A row of a has 32 bytes. With e4m3, the sums keep only 14
/// significant bits, and every term is truncated to those, so long sums belong in other registers.
template <int N, bool IsBFloat16>
__device__ inline void chunk_wgmma(float* d, const Fragment& a, u64 b, u32 accumulates) {
  if constexpr (N == 128) {
    HALFWEIGHT_CHUNK_WGMMA("128", "{" HALFWEIGHT_LIST64 "},{%64,%65,%66,%67},%68", "%69", HALFWEIGHT_D32(0),
                           HALFWEIGHT_D32(32));
  } else if constexpr (N == 160) {
    HALFWEIGHT_CHUNK_WGMMA("160", "{" HALFWEIGHT_LIST80 "},{%80,%81,%82,%83},%84", "%85", HALFWEIGHT_D32(0),
                           HALFWEIGHT_D32(32), HALFWEIGHT_D16(64));
  } else if constexpr (N == 192) {
    HALFWEIGHT_CHUNK_WGMMA("192", "{" HALFWEIGHT_LIST96 "},{%96,%97,%98,%99},%100", "%101", HALFWEIGHT_D32(0),
                           HALFWEIGHT_D32(32), HALFWEIGHT_D32(64));
  } else if constexpr (N == 224) {
    HALFWEIGHT_CHUNK_WGMMA("224", "{" HALFWEIGHT_LIST112 "},{%112,%113,%114,%115},%116", "%117", HALFWEIGHT_D32(0),
                           HALFWEIGHT_D32(32), HALFWEIGHT_D32(64), HALFWEIGHT_D16(96));
  } else {
    static_assert(N == 256);
    HALFWEIGHT_CHUNK_WGMMA("256", "{" HALFWEIGHT_LIST128 "},{%128,%129,%130,%131},%132", "%133", HALFWEIGHT_D32(0),
                           HALFWEIGHT_D32(32), HALFWEIGHT_D32(64), HALFWEIGHT_D32(96));
  }
}

#undef HALFWEIGHT_CHUNK_WGMMA
#undef HALFWEIGHT_CHUNK_WGMMA_AS

}  // namespace halfweight::gpu
