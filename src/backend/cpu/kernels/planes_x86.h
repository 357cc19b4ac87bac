// The byte planes of `dense12` (backend/cpu/planes.h), for both of x86's instruction sets.
#pragma once

#include <immintrin.h>

#include "backend/cpu/kernels/kernels.h"

namespace halfweight::cpu {

/// The parameter makes each instruction set compile its own copy of these functions.
template <typename Isa>
class X86Planes {
  friend Isa;
  X86Planes() = default;

 public:
  using Plane = long long __attribute__((vector_size(32)));  // NOLINT(google-runtime-int): as in __m256i.

  static Plane load_plane(const std::uint8_t* bytes) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes));
  }

  static Plane decode_highs(const std::uint8_t* codes, std::uint8_t base) {
    const __m128i distances = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, -128, -127, -126, -125, -124, -123, -122, -121);
    const __m256i highs = _mm256_broadcastsi128_si256(_mm_add_epi8(distances, _mm_set1_epi8(static_cast<char>(base))));
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
    const __m256i halves = _mm256_srlv_epi32(twice, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4));
    return _mm256_shuffle_epi8(highs, _mm256_and_si256(halves, _mm256_set1_epi8(0xF)));
  }

  static Plane restore_zeros(Plane lows, Plane highs, std::uint8_t base) {
    const __m256i differences =
        _mm256_or_si256(lows, _mm256_xor_si256(highs, _mm256_set1_epi8(static_cast<char>(base))));
    return _mm256_andnot_si256(_mm256_cmpeq_epi8(differences, _mm256_setzero_si256()), highs);
  }

  /// The weights of rows 8 * `quarter` to 8 * `quarter` + 7, as fp32.
  static __m256 join_quarter(Plane lows, Plane highs, int quarter) {
    const __m256i pairs = quarter < 2 ? _mm256_unpacklo_epi8(lows, highs) : _mm256_unpackhi_epi8(lows, highs);
    return _mm256_castsi256_ps(quarter % 2 == 0 ? _mm256_slli_epi32(pairs, 16)
                                                : _mm256_and_si256(pairs, _mm256_set1_epi32(-0x10000)));
  }
};

}  // namespace halfweight::cpu
