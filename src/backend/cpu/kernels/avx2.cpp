#ifdef __x86_64__

#include <immintrin.h>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/target.h"

namespace halfweight::cpu {
namespace {

/// For each mask of 8 bits, the byte shuffle that moves packed values to the top of their `kLaneBytes` lanes: first
/// from a window of 8 values that starts with them, and then from one that ends with them.
template <int kValueBytes, int kLaneBytes>
constexpr auto make_shuffles() {
  constexpr std::uint8_t kZero = 0x80;
  constexpr unsigned kMasks = 256;
  std::array<std::array<std::uint8_t, std::size_t{8} * kLaneBytes>, std::size_t{2} * kMasks> shuffles{};
  for (unsigned i = 0; i < shuffles.size(); ++i) {
    const unsigned bits = i % kMasks;
    shuffles[i].fill(kZero);
    std::uint8_t next = i < kMasks ? 0 : (8 - std::popcount(bits)) * kValueBytes;
    for (unsigned lane = 0; lane < 8; ++lane) {
      if (((bits >> lane) & 1U) == 0) continue;
      for (int byte = kValueBytes; byte > 0; --byte) shuffles[i][((lane + 1) * kLaneBytes) - byte] = next++;
    }
  }
  return shuffles;
}
template <int kValueBytes, int kLaneBytes>
alignas(64) constexpr auto kShuffles = make_shuffles<kValueBytes, kLaneBytes>();

}  // namespace
}  // namespace halfweight::cpu

HALFWEIGHT_BEGIN_TARGET("avx2,fma,f16c,bmi,bmi2,popcnt")

#include "backend/cpu/kernels/planes_x86.h"
#include "backend/cpu/kernels/table.h"

namespace halfweight::cpu {
namespace {

struct Avx2 : X86Planes<Avx2> {
  using Floats = float __attribute__((vector_size(32)));
  using Bits = std::uint32_t __attribute__((vector_size(32)));
  /// Each lane is two sums of 16 bits, which saves widening every product.
  using Dots = std::int16_t __attribute__((vector_size(32)));
  static constexpr std::int64_t kLanes = 8;
  static constexpr int kTileRows = 3;
  static constexpr std::int64_t kSpanColumns = kChunkColumns;
  static constexpr int kDotTokens = 2;
  static constexpr int kDotVectors = 2;
  static constexpr float kExpandedLevel = 0x1p24F;

  static Floats broadcast(float value) { return _mm256_set1_ps(value); }
  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  template <DType kType>
  static Floats widen(const Half* values) {
    if constexpr (kType == DType::kFloat16) return _mm256_cvtph_ps(load_bytes(values));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_bytes(values)), 16));
  }

  /// Finds 8 consecutive values that include those of `vector`. These windows start or end at the column's start,
  /// middle or end, so that all four take only two population counts: instructions are what limits decoding.
  template <typename Value>
  static const Value* window(std::uint32_t mask, int vector, const Value* values, std::int64_t& at) {
    const Value* start = values + at;
    if (vector == 0) return start;
    if (vector < 3) return start + _mm_popcnt_u64(mask & 0xFFFFU) - (vector == 1 ? kLanes : 0);
    at += _mm_popcnt_u64(mask);
    return values + at - kLanes;
  }

  /// The entry of `kShuffles` for one vector of a column. Its offset takes only a rotation and an AND.
  template <typename Value, int kLaneBytes>
  static const std::uint8_t* shuffle(std::uint32_t mask, int vector) {
    constexpr int kShift = std::countr_zero(unsigned{kLanes * kLaneBytes});
    const auto& table = kShuffles<sizeof(Value), kLaneBytes>;
    const std::uint64_t offset = std::rotr(mask, (vector * kLanes) - kShift) & (0xFFU << kShift);
    return reinterpret_cast<const std::uint8_t*>(&table) + (vector % 2 * sizeof table / 2) + offset;
  }

  /// A bfloat16 is the top half of a float, so its shuffle widens it too.
  template <DType kType>
  static Floats expand(std::uint32_t mask, int vector, const Half* values, std::int64_t& at) {
    const __m128i packed = load_bytes(window(mask, vector, values, at));
    if constexpr (kType == DType::kFloat16)
      return _mm256_cvtph_ps(_mm_shuffle_epi8(packed, load_bytes(shuffle<Half, 2>(mask, vector))));
    return _mm256_castsi256_ps(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(packed), load_plane(shuffle<Half, 4>(mask, vector))));
  }

  static Floats widen_levels(const std::int8_t* levels) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(levels))));
  }

  /// A level at the top of its lane needs no sign extension.
  static Floats expand_levels(std::uint32_t mask, int vector, const std::int8_t* levels, std::int64_t& at) {
    std::int64_t packed = 0;
    std::memcpy(&packed, window(mask, vector, levels, at), sizeof packed);
    return _mm256_cvtepi32_ps(
        _mm256_shuffle_epi8(_mm256_set1_epi64x(packed), load_plane(shuffle<std::int8_t, 4>(mask, vector))));
  }

  static Floats widen_fp8(const std::int8_t* levels) {
    const __m128i words = _mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(levels)));
    return _mm256_cvtph_ps(_mm_and_si128(_mm_slli_epi16(words, 7), _mm_set1_epi16(kFp8InHalf)));
  }

  static Floats widen_fp4(Bits codes) {
    const Floats sizes = _mm256_permutevar8x32_ps(_mm256_loadu_ps(kFp4Values.data()), reinterpret_cast<__m256i>(codes));
    return reinterpret_cast<Floats>(reinterpret_cast<Bits>(sizes) | (codes >> 3 << 31));
  }

  static Dots dot(Dots sums, Bits levels, Bits digits) {
    sums += reinterpret_cast<Dots>(
        _mm256_maddubs_epi16(reinterpret_cast<__m256i>(levels), reinterpret_cast<__m256i>(digits)));
    asm("" : "+x"(sums));  // Otherwise GCC puts off the additions, and spills the products.
    return sums;
  }
  static Floats widen_dots(Dots sums) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(reinterpret_cast<__m256i>(sums), _mm256_set1_epi16(1)));
  }

  static Floats join_planes(Plane lows, Plane highs, int vector) { return join_quarter(lows, highs, vector); }

  static __m128i load_bytes(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
};

}  // namespace

constinit const Kernels kAvx2Kernels = kKernelsOf<Avx2>;

}  // namespace halfweight::cpu

HALFWEIGHT_END_TARGET

#endif
