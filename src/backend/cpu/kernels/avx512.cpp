#ifdef __x86_64__

#include <immintrin.h>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/target.h"

HALFWEIGHT_BEGIN_TARGET("avx512f,avx512bw,avx512vbmi2,avx512vnni,avx2,fma,f16c,bmi,bmi2,popcnt")

#include "backend/cpu/kernels/planes_x86.h"
#include "backend/cpu/kernels/table.h"

namespace halfweight::cpu {
namespace {

struct Avx512 : X86Planes<Avx512> {
  using Floats = float __attribute__((vector_size(64)));
  using Bits = std::uint32_t __attribute__((vector_size(64)));
  using Dots = std::int32_t __attribute__((vector_size(64)));
  static constexpr std::int64_t kLanes = 16;
  static constexpr int kTileRows = 12;
  static constexpr std::int64_t kSpanColumns = kDepth;
  static constexpr int kDotTokens = 4;
  static constexpr int kDotVectors = 2;
  static constexpr float kExpandedLevel = 1;
  /// Unmasked intrinsics compile to the same instructions, but draw false warnings from GCC 12.
  static constexpr __mmask16 kAll = 0xFFFF;

  static Floats broadcast(float value) { return _mm512_set1_ps(value); }
  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  template <DType kType>
  static Floats widen(const Half* values) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values));
    if constexpr (kType == DType::kFloat16) return _mm512_maskz_cvtph_ps(kAll, halves);
    return reinterpret_cast<Floats>(reinterpret_cast<Bits>(_mm512_maskz_cvtepu16_epi32(kAll, halves)) << 16);
  }

  /// Zeros to expand into. On Zen, an expansion that zeroes the other lanes itself waits for the old contents of its
  /// register. The compiler would choose that form if it knew these to be zeros.
  static __m512i opaque_zeros() {
    __m512i zeros = _mm512_setzero_si512();
    asm("" : "+v"(zeros));
    return zeros;
  }

  /// One expansion covers the column; the compiler shares it between the two vectors.
  template <DType kType>
  static Floats expand(std::uint32_t mask, int vector, const Half* values, std::int64_t& at) {
    const __m512i column = _mm512_mask_expand_epi16(opaque_zeros(), mask, _mm512_loadu_si512(values + at));
    if (vector == 1) at += _mm_popcnt_u64(mask);
    if constexpr (kType == DType::kFloat16) {
      return _mm512_maskz_cvtph_ps(kAll, vector == 0 ? _mm512_maskz_extracti64x4_epi64(0xF, column, 0)
                                                     : _mm512_maskz_extracti64x4_epi64(0xF, column, 1));
    }
    // A bfloat16 is the top half of a float: that half of each lane picks its value, and the other is zeroed.
    constexpr __mmask32 kTopHalves = 0xAAAAAAAA;
    const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Bits picks = (lanes + static_cast<std::uint32_t>(vector * kLanes)) << 16;
    return _mm512_castsi512_ps(_mm512_maskz_permutexvar_epi16(kTopHalves, reinterpret_cast<__m512i>(picks), column));
  }

  static Floats convert_levels(__m128i levels) {
    return _mm512_maskz_cvtepi32_ps(kAll, _mm512_maskz_cvtepi8_epi32(kAll, levels));
  }

  static Floats widen_levels(const std::int8_t* levels) {
    return convert_levels(_mm_loadu_si128(reinterpret_cast<const __m128i*>(levels)));
  }

  static Floats expand_levels(std::uint32_t mask, int vector, const std::int8_t* levels, std::int64_t& at) {
    const __m512i column = _mm512_mask_expand_epi8(opaque_zeros(), mask, _mm512_loadu_si512(levels + at));
    if (vector == 1) at += _mm_popcnt_u64(mask);
    return convert_levels(vector == 0 ? _mm512_maskz_extracti32x4_epi32(0xF, column, 0)
                                      : _mm512_maskz_extracti32x4_epi32(0xF, column, 1));
  }

  static Floats widen_fp8(const std::int8_t* levels) {
    const __m256i words = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(levels)));
    return _mm512_maskz_cvtph_ps(kAll, _mm256_and_si256(_mm256_slli_epi16(words, 7), _mm256_set1_epi16(kFp8InHalf)));
  }

  static Floats widen_fp4(Bits codes) {
    return _mm512_maskz_permutexvar_ps(kAll, reinterpret_cast<__m512i>(codes), _mm512_loadu_ps(kFp4Values.data()));
  }

  static Dots dot(Dots sums, Bits levels, Bits digits) {
    // With the intrinsic, GCC 12 copies the sums from register to register, which costs an eighth of the speed.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(digits));
    return sums;
  }
  static Floats widen_dots(Dots sums) { return __builtin_convertvector(sums, Floats); }

  static Floats join_planes(Plane lows, Plane highs, int vector) {
    const __m256d first = _mm256_castps_pd(join_quarter(lows, highs, 2 * vector));
    const __m256d second = _mm256_castps_pd(join_quarter(lows, highs, (2 * vector) + 1));
    return _mm512_castpd_ps(_mm512_maskz_insertf64x4(0xFF, _mm512_castpd256_pd512(first), second, 1));
  }
};

}  // namespace

constinit const Kernels kAvx512Kernels = kKernelsOf<Avx512>;

}  // namespace halfweight::cpu

HALFWEIGHT_END_TARGET

#endif
