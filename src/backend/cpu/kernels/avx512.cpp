#ifdef __x86_64__

#include <immintrin.h>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/target.h"

HALFWEIGHT_BEGIN_TARGET("avx512f,avx2,fma,f16c,bmi,bmi2,popcnt")

#include "backend/cpu/kernels/table.h"

namespace halfweight::cpu {
namespace {

/// Expanding after widening needs only the foundation instructions, which every AVX-512 processor has.
struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Bits = std::uint32_t __attribute__((vector_size(64)));
  static constexpr std::int64_t kLanes = 16;
  static constexpr int kTileRows = 12;

  static Floats broadcast(float value) { return _mm512_set1_ps(value); }
  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  template <DType kType>
  static Floats widen(const Half* values) {
    // The unmasked intrinsics compile to the same, but draw false warnings from GCC 12.
    constexpr __mmask16 kAll = 0xFFFF;
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values));
    if constexpr (kType == DType::kFloat16) return _mm512_maskz_cvtph_ps(kAll, halves);
    return reinterpret_cast<Floats>(reinterpret_cast<Bits>(_mm512_maskz_cvtepu16_epi32(kAll, halves)) << 16);
  }

  template <DType kType>
  static Floats expand(std::uint64_t bits, const Half*& values) {
    const Floats packed = widen<kType>(values);
    values += _mm_popcnt_u64(bits);
    return _mm512_maskz_expand_ps(static_cast<__mmask16>(bits), packed);
  }
};

}  // namespace

constinit const Kernels kAvx512Kernels = kKernelsOf<Avx512>;

}  // namespace halfweight::cpu

HALFWEIGHT_END_TARGET

#endif
