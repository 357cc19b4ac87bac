#ifdef __x86_64__

#include <immintrin.h>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/target.h"

namespace halfweight::cpu {
namespace {

/// For each mask of 8 bits, the byte shuffle that moves packed 16-bit values to the top of their `kLaneBytes` lanes.
template <int kLaneBytes>
constexpr auto make_shuffles() {
  constexpr std::uint8_t kZero = 0x80;
  std::array<std::array<std::uint8_t, std::size_t{8} * kLaneBytes>, 256> shuffles{};
  for (unsigned bits = 0; bits < shuffles.size(); ++bits) {
    shuffles[bits].fill(kZero);
    std::uint8_t next = 0;
    for (unsigned lane = 0; lane < 8; ++lane) {
      if (((bits >> lane) & 1U) == 0) continue;
      shuffles[bits][((lane + 1) * kLaneBytes) - 2] = next++;
      shuffles[bits][((lane + 1) * kLaneBytes) - 1] = next++;
    }
  }
  return shuffles;
}
alignas(64) constexpr auto kToFloats = make_shuffles<4>();
alignas(64) constexpr auto kToHalves = make_shuffles<2>();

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

  static Floats broadcast(float value) { return _mm256_set1_ps(value); }
  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  template <DType kType>
  static Floats widen(const Half* values) {
    if constexpr (kType == DType::kFloat16) return _mm256_cvtph_ps(load_bytes(values));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_bytes(values)), 16));
  }

  /// Decoding is bound by its count of instructions. One rotation and one AND make the table's offset, which has as
  /// many bits set as the mask's byte.
  template <DType kType>
  static Floats expand(std::uint32_t mask, int vector, const Half* values, std::int64_t& at) {
    constexpr int kShift = kType == DType::kBFloat16 ? 5 : 4;
    const void* table = kType == DType::kBFloat16 ? static_cast<const void*>(&kToFloats) : &kToHalves;
    const std::uint64_t offset = std::rotr(mask, (vector * kLanes) - kShift) & (0xFFU << kShift);
    const Floats placed = place<kType>(values + at, static_cast<const std::uint8_t*>(table) + offset);
    at += _mm_popcnt_u64(offset);
    return placed;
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
