// Hopper's asynchronous tensor-core instructions, issued by a warpgroup of four warps.
#pragma once

#include "backend/gpu/ptx/mma.cuh"

namespace halfweight::gpu {

inline constexpr int kWarpgroupSize = 4 * kWarpSize;
/// A B operand lies in shared memory as rows of this many bytes, swizzled in groups of eight rows.
inline constexpr int kSwizzleBytes = 128;
inline constexpr int kSwizzleGroupBytes = 8 * kSwizzleBytes;

/// Describes the B operand that starts `offset` bytes after a shared address.
__device__ inline u64 swizzled_operand(u32 address, int offset) {
  constexpr u64 kLayout = (u64{kSwizzleGroupBytes / 16} << 32U) | (u64{1} << 62U);
  return kLayout | ((address / 16) + (offset / 16) + (1U << 16U));
}

#define HALFWEIGHT_D4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define HALFWEIGHT_D16(i) HALFWEIGHT_D4(i), HALFWEIGHT_D4((i) + 4), HALFWEIGHT_D4((i) + 8), HALFWEIGHT_D4((i) + 12)
#define HALFWEIGHT_WGMMA_AS(shape, type, operands, ...)                                 \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type " " operands \
               : __VA_ARGS__                                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(Transposed ? 1 : 0))
#define HALFWEIGHT_WGMMA(shape, operands, ...)                 \
  if constexpr (T == DType::kBFloat16) {                       \
    HALFWEIGHT_WGMMA_AS(shape, "bf16", operands, __VA_ARGS__); \
  } else {                                                     \
    HALFWEIGHT_WGMMA_AS(shape, "f16", operands, __VA_ARGS__);  \
  }

/// d (64 x N, N / 2 values a thread) += a (64 x 16) b (16 x N). Rows in shared memory are b's columns,
/// or its rows if `Transposed`.
template <DType T, int N, bool Transposed = false>
__device__ inline void wgmma(float* d, const Fragment& a, u64 b) {
  if constexpr (N == 8) {
    HALFWEIGHT_WGMMA("m64n8k16", "{%0,%1,%2,%3},{%4,%5,%6,%7},%8,1,1,1,%9;", HALFWEIGHT_D4(0))
  } else if constexpr (N == 16) {
    HALFWEIGHT_WGMMA("m64n16k16", "{%0,%1,%2,%3,%4,%5,%6,%7},{%8,%9,%10,%11},%12,1,1,1,%13;", HALFWEIGHT_D4(0),
                     HALFWEIGHT_D4(4))
  } else if constexpr (N == 32) {
    HALFWEIGHT_WGMMA("m64n32k16",
                     "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15},{%16,%17,%18,%19},%20,1,1,1,%21;",
                     HALFWEIGHT_D16(0))
  } else if constexpr (N == 64) {
    HALFWEIGHT_WGMMA("m64n64k16",
                     "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,"
                     "%26,%27,%28,%29,%30,%31},{%32,%33,%34,%35},%36,1,1,1,%37;",
                     HALFWEIGHT_D16(0), HALFWEIGHT_D16(16))
  } else if constexpr (N == 128) {
    HALFWEIGHT_WGMMA("m64n128k16",
                     "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,"
                     "%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,"
                     "%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63},{%64,%65,%66,%67},%68,1,1,1,%69;",
                     HALFWEIGHT_D16(0), HALFWEIGHT_D16(16), HALFWEIGHT_D16(32), HALFWEIGHT_D16(48))
  } else {
    static_assert(!Transposed);
    constexpr int kFirst = N > 128 ? 128 : 64;
    wgmma<T, kFirst>(d, a, b);
    wgmma<T, N - kFirst>(d + (kFirst / 2), a, b + (kFirst * kSwizzleBytes / 16));
  }
}

#undef HALFWEIGHT_WGMMA
#undef HALFWEIGHT_WGMMA_AS
#undef HALFWEIGHT_D16
#undef HALFWEIGHT_D4

/// Orders writes to operand registers before the `wgmma`s that follow.
__device__ inline void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;"); }
__device__ inline void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;"); }

template <int Pending>
__device__ inline void await_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending));
}

/// Keeps the compiler from moving uses of accumulators across this point.
template <int Count>
__device__ inline void pin(float (&values)[Count]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

/// Moves registers between the warpgroups of a block. Every thread of a warpgroup makes the same call.
template <int Registers>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace halfweight::gpu
