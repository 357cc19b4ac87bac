// Hopper's asynchronous tensor-core instructions, issued by a warpgroup of four warps.
#pragma once

#include "backend/gpu/kernels/common/ptx/operand.cuh"

namespace halfweight::gpu {

/// Describes the B operand that starts `offset` bytes after a shared address.
__device__ inline u64 swizzled_operand(u32 address, int offset) {
  constexpr u64 kLayout = (u64{kSwizzleGroupBytes / 16} << 32U) | (u64{1} << 62U);
  return kLayout | ((address / 16) + (offset / 16) + (1U << 16U));
}

#define HALFWEIGHT_LIST4 "%0,%1,%2,%3"
#define HALFWEIGHT_LIST8 HALFWEIGHT_LIST4 ",%4,%5,%6,%7"
#define HALFWEIGHT_LIST16 HALFWEIGHT_LIST8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define HALFWEIGHT_LIST32 HALFWEIGHT_LIST16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define HALFWEIGHT_LIST48 HALFWEIGHT_LIST32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define HALFWEIGHT_LIST64 HALFWEIGHT_LIST48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define HALFWEIGHT_LIST80 HALFWEIGHT_LIST64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define HALFWEIGHT_LIST96 HALFWEIGHT_LIST80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define HALFWEIGHT_LIST112 \
  HALFWEIGHT_LIST96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define HALFWEIGHT_LIST128 \
  HALFWEIGHT_LIST112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define HALFWEIGHT_D4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define HALFWEIGHT_D8(i) HALFWEIGHT_D4(i), HALFWEIGHT_D4((i) + 4)
#define HALFWEIGHT_D16(i) HALFWEIGHT_D8(i), HALFWEIGHT_D8((i) + 8)
#define HALFWEIGHT_D32(i) HALFWEIGHT_D16(i), HALFWEIGHT_D16((i) + 16)
#define HALFWEIGHT_WGMMA_AS(n, type, operands, metadata, choice, ...)                                               \
  if constexpr (Kind == Operand::kPlain || Kind == Operand::kTransposed) {                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" n "k16.f32." type "." type " " operands ",1,1,1," choice ";"   \
                 : __VA_ARGS__                                                                                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(Kind == Operand::kTransposed ? 1 : 0));  \
  } else {                                                                                                          \
    asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" n "k32.f32." type "." type " " operands "," metadata        \
                 "," choice ",1,1,1,0;"                                                                             \
                 : __VA_ARGS__                                                                                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(Kind == Operand::kSecondSparse ? 1 : 0), \
                   "r"(positions));                                                                                 \
  }
#define HALFWEIGHT_WGMMA(n, ...)                \
  if constexpr (T == DType::kBFloat16) {        \
    HALFWEIGHT_WGMMA_AS(n, "bf16", __VA_ARGS__) \
  } else {                                      \
    HALFWEIGHT_WGMMA_AS(n, "f16", __VA_ARGS__)  \
  }

/// d (64 x N, N / 2 values a thread) += a b.
template <DType T, int N, Operand Kind = Operand::kPlain>
__device__ inline void wgmma(float* d, const Fragment& a, u64 b, u32 positions = 0) {
  if constexpr (N == 8) {
    HALFWEIGHT_WGMMA("8", "{" HALFWEIGHT_LIST4 "},{%4,%5,%6,%7},%8", "%10", "%9", HALFWEIGHT_D4(0))
  } else if constexpr (N == 16) {
    HALFWEIGHT_WGMMA("16", "{" HALFWEIGHT_LIST8 "},{%8,%9,%10,%11},%12", "%14", "%13", HALFWEIGHT_D4(0),
                     HALFWEIGHT_D4(4))
  } else if constexpr (N == 32) {
    HALFWEIGHT_WGMMA("32", "{" HALFWEIGHT_LIST16 "},{%16,%17,%18,%19},%20", "%22", "%21", HALFWEIGHT_D16(0))
  } else if constexpr (N == 64) {
    HALFWEIGHT_WGMMA("64", "{" HALFWEIGHT_LIST32 "},{%32,%33,%34,%35},%36", "%38", "%37", HALFWEIGHT_D32(0))
  } else if constexpr (N == 96) {
    HALFWEIGHT_WGMMA("96", "{" HALFWEIGHT_LIST48 "},{%48,%49,%50,%51},%52", "%54", "%53", HALFWEIGHT_D32(0),
                     HALFWEIGHT_D16(32))
  } else if constexpr (N == 128) {
    HALFWEIGHT_WGMMA("128", "{" HALFWEIGHT_LIST64 "},{%64,%65,%66,%67},%68", "%70", "%69", HALFWEIGHT_D32(0),
                     HALFWEIGHT_D32(32))
  } else if constexpr (N == 144) {
    HALFWEIGHT_WGMMA("144", "{" HALFWEIGHT_LIST64 ",%64,%65,%66,%67,%68,%69,%70,%71},{%72,%73,%74,%75},%76", "%78",
                     "%77", HALFWEIGHT_D32(0), HALFWEIGHT_D32(32), HALFWEIGHT_D8(64))
  } else if constexpr (N == 160) {
    HALFWEIGHT_WGMMA("160", "{" HALFWEIGHT_LIST80 "},{%80,%81,%82,%83},%84", "%86", "%85", HALFWEIGHT_D32(0),
                     HALFWEIGHT_D32(32), HALFWEIGHT_D16(64))
  } else if constexpr (N == 176) {
    HALFWEIGHT_WGMMA("176", "{" HALFWEIGHT_LIST80 ",%80,%81,%82,%83,%84,%85,%86,%87},{%88,%89,%90,%91},%92", "%94",
                     "%93", HALFWEIGHT_D32(0), HALFWEIGHT_D32(32), HALFWEIGHT_D16(64), HALFWEIGHT_D8(80))
  } else if constexpr (N == 192) {
    HALFWEIGHT_WGMMA("192", "{" HALFWEIGHT_LIST96 "},{%96,%97,%98,%99},%100", "%102", "%101", HALFWEIGHT_D32(0),
                     HALFWEIGHT_D32(32), HALFWEIGHT_D32(64))
  } else if constexpr (N == 208) {
    HALFWEIGHT_WGMMA("208", "{" HALFWEIGHT_LIST96 ",%96,%97,%98,%99,%100,%101,%102,%103},{%104,%105,%106,%107},%108",
                     "%110", "%109", HALFWEIGHT_D32(0), HALFWEIGHT_D32(32), HALFWEIGHT_D32(64), HALFWEIGHT_D8(96))
  } else if constexpr (N == 224) {
    HALFWEIGHT_WGMMA("224", "{" HALFWEIGHT_LIST112 "},{%112,%113,%114,%115},%116", "%118", "%117", HALFWEIGHT_D32(0),
                     HALFWEIGHT_D32(32), HALFWEIGHT_D32(64), HALFWEIGHT_D16(96))
  } else if constexpr (N == 240) {
    HALFWEIGHT_WGMMA(
        "240", "{" HALFWEIGHT_LIST112 ",%112,%113,%114,%115,%116,%117,%118,%119},{%120,%121,%122,%123},%124", "%126",
        "%125", HALFWEIGHT_D32(0), HALFWEIGHT_D32(32), HALFWEIGHT_D32(64), HALFWEIGHT_D16(96), HALFWEIGHT_D8(112))
  } else {
    static_assert(N == 256);
    HALFWEIGHT_WGMMA("256", "{" HALFWEIGHT_LIST128 "},{%128,%129,%130,%131},%132", "%134", "%133", HALFWEIGHT_D32(0),
                     HALFWEIGHT_D32(32), HALFWEIGHT_D32(64), HALFWEIGHT_D32(96))
  }
}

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
