#ifdef __x86_64__

#include <immintrin.h>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/target.h"

namespace halfweight::cpu {
namespace {

/// For each mask of 8 bits, the byte shuffle that moves packed values to the top of their `kLaneBytes` lanes.
template <int kValueBytes, int kLaneBytes>
constexpr auto make_shuffles() {
  constexpr std::uint8_t kZero = 0x80;
  std::array<std::array<std::uint8_t, std::size_t{8} * kLaneBytes>, 256> shuffles{};
  for (unsigned bits = 0; bits < shuffles.size(); ++bits) {
    shuffles[bits].fill(kZero);
    std::uint8_t next = 0;
    for (unsigned lane = 0; lane < 8; ++lane) {
      if (((bits >> lane) & 1U) == 0) continue;
      for (int byte = kValueBytes; byte > 0; --byte) shuffles[bits][((lane + 1) * kLaneBytes) - byte] = next++;
    }
  }
  return shuffles;
}
alignas(64) constexpr auto kToFloats = make_shuffles<2, 4>();
alignas(64) constexpr auto kToHalves = make_shuffles<2, 2>();
alignas(64) constexpr auto kToInts = make_shuffles<1, 4>();

}  // namespace
}  // namespace halfweight::cpu

HALFWEIGHT_BEGIN_TARGET("avx2,fma,f16c,bmi,bmi2,popcnt")

#include "backend/cpu/kernels/table.h"

namespace halfweight::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Bits = std::uint32_t __attribute__((vector_size(32)));
  static constexpr std::int64_t kLanes = 8;
  static constexpr int kTileRows = 3;
  static constexpr float kExpandedLevel = 0x1p24F;

  static Floats broadcast(float value) { return _mm256_set1_ps(value); }
  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  template <DType kType>
  static Floats widen(const Half* values) {
    if constexpr (kType == DType::kFloat16) return _mm256_cvtph_ps(load_bytes(values));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_bytes(values)), 16));
  }

  /// Decoding is bound by its count of instructions. One rotation and one AND make the offset into a table of shuffles,
  /// which has as many bits set as the mask's byte.
  template <int kShift>
  static std::uint64_t shuffle_offset(std::uint32_t mask, int vector) {
    return std::rotr(mask, (vector * kLanes) - kShift) & (0xFFU << kShift);
  }

  template <DType kType>
  static Floats expand(std::uint32_t mask, int vector, const Half* values, std::int64_t& at) {
    constexpr int kShift = kType == DType::kBFloat16 ? 5 : 4;
    const void* table = kType == DType::kBFloat16 ? static_cast<const void*>(&kToFloats) : &kToHalves;
    const std::uint64_t offset = shuffle_offset<kShift>(mask, vector);
    const Floats placed = place<kType>(values + at, static_cast<const std::uint8_t*>(table) + offset);
    at += _mm_popcnt_u64(offset);
    return placed;
  }

  static Floats widen_levels(const std::int8_t* levels) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(levels))));
  }

  /// A level at the top of its lane needs no sign extension.
  static Floats expand_levels(std::uint32_t mask, int vector, const std::int8_t* levels, std::int64_t& at) {
    const std::uint64_t offset = shuffle_offset<5>(mask, vector);
    const auto* shuffle = reinterpret_cast<const __m256i*>(reinterpret_cast<const std::uint8_t*>(&kToInts) + offset);
    std::int64_t packed = 0;
    std::memcpy(&packed, levels + at, sizeof packed);
    at += _mm_popcnt_u64(offset);
    return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(_mm256_set1_epi64x(packed), _mm256_load_si256(shuffle)));
  }

  static __m128i load_bytes(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

  /// A bfloat16 is the top half of a float, so its shuffle widens it too.
  template <DType kType>
  static Floats place(const Half* values, const std::uint8_t* shuffle) {
    if constexpr (kType == DType::kFloat16)
      return _mm256_cvtph_ps(_mm_shuffle_epi8(load_bytes(values), load_bytes(shuffle)));
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_bytes(values)),
                                                   _mm256_load_si256(reinterpret_cast<const __m256i*>(shuffle))));
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = kKernelsOf<Avx2>;

}  // namespace halfweight::cpu

HALFWEIGHT_END_TARGET

#endif
