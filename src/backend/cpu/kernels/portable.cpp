#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/table.h"

namespace halfweight::cpu {
namespace {

/// The layer for any processor. It uses the compiler's generic vectors, which become NEON or SSE2.
struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Bits = std::uint32_t __attribute__((vector_size(16)));
  using Ints = std::int32_t __attribute__((vector_size(16)));
  using Halves = Half __attribute__((vector_size(8)));
  using Levels = std::int8_t __attribute__((vector_size(4)));
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  /// Each lane is two sums of 16 bits, the widest that SSE2 multiplies in one instruction.
  using Dots = std::int16_t __attribute__((vector_size(16)));
  struct Plane {
    Bytes first;
    Bytes second;
  };
  static constexpr std::int64_t kLanes = 4;
  static constexpr int kTileRows = 2;
  static constexpr std::int64_t kSpanColumns = kChunkColumns;
  static constexpr int kDotTokens = 1;
  static constexpr int kDotVectors = 4;
  static constexpr float kExpandedLevel = 1;

  static Floats broadcast(float value) { return Floats{value, value, value, value}; }
  static Floats fma(Floats a, Floats b, Floats c) { return (a * b) + c; }

  template <DType kType>
  static Floats widen(const Half* values) {
    Halves halves;
    std::memcpy(&halves, values, sizeof halves);
    return convert<kType>(__builtin_convertvector(halves, Bits));
  }

  template <DType kType>
  static Floats expand(std::uint32_t mask, int vector, const Half* values, std::int64_t& at) {
    return convert<kType>(reinterpret_cast<Bits>(place(mask, vector, values, at)));
  }

  static Floats widen_levels(const std::int8_t* levels) {
    Levels bytes;
    std::memcpy(&bytes, levels, sizeof bytes);
    return __builtin_convertvector(__builtin_convertvector(bytes, Ints), Floats);
  }

  static Floats expand_levels(std::uint32_t mask, int vector, const std::int8_t* levels, std::int64_t& at) {
    return __builtin_convertvector(place(mask, vector, levels, at), Floats);
  }

  static Floats widen_fp8(const std::int8_t* levels) {
    Levels bytes;
    std::memcpy(&bytes, levels, sizeof bytes);
    const auto words = reinterpret_cast<Bits>(__builtin_convertvector(bytes, Ints));
    return convert<DType::kFloat16>((words << 7) & static_cast<Half>(kFp8InHalf));
  }

  static Floats widen_fp4(Bits codes) {
    codes &= 0xF;
    return Floats{kFp4Values[codes[0]], kFp4Values[codes[1]], kFp4Values[codes[2]], kFp4Values[codes[3]]};
  }

  static Dots dot(Dots sums, Bits levels, Bits digits) {
    const auto left = reinterpret_cast<Dots>(levels);
    const auto right = reinterpret_cast<Dots>(digits);
    return sums + ((left & 0xFF) * ((right << 8) >> 8)) + ((left >> 8) * (right >> 8));
  }
  static Floats widen_dots(Dots sums) {
    const auto pairs = reinterpret_cast<Ints>(sums);
    return __builtin_convertvector(((pairs << 16) >> 16) + (pairs >> 16), Floats);
  }

  static Bytes load_bytes(const std::uint8_t* from) {
    Bytes bytes;
    std::memcpy(&bytes, from, sizeof bytes);
    return bytes;
  }

  static Plane load_plane(const std::uint8_t* bytes) { return {load_bytes(bytes), load_bytes(bytes + sizeof(Bytes))}; }

  static Plane decode_highs(const std::uint8_t* codes, std::uint8_t base) {
    const Bytes pairs = load_bytes(codes);
    const Bytes swapped = (pairs << 4) | (pairs >> 4);
    return {((pairs & 7) | (swapped & 0x80)) + base, ((swapped & 7) | (pairs & 0x80)) + base};
  }

  static Plane restore_zeros(Plane lows, Plane highs, std::uint8_t base) {
    const auto restore = [base](Bytes low, Bytes high) {
      return high & reinterpret_cast<Bytes>((low | (high ^ base)) != 0);
    };
    return {restore(lows.first, highs.first), restore(lows.second, highs.second)};
  }

  static Floats join_planes(Plane lows, Plane highs, int vector) {
    const Bytes low = vector % 2 == 0 ? lows.first : lows.second;
    const Bytes high = vector % 2 == 0 ? highs.first : highs.second;
    const int i = vector / 4 * 8;
    const auto pairs = reinterpret_cast<Bits>(Bytes{low[i], high[i], low[i + 1], high[i + 1], low[i + 2], high[i + 2],
                                                    low[i + 3], high[i + 3], low[i + 4], high[i + 4], low[i + 5],
                                                    high[i + 5], low[i + 6], high[i + 6], low[i + 7], high[i + 7]});
    return reinterpret_cast<Floats>(vector / 2 % 2 == 0 ? pairs << 16 : pairs & 0xFFFF0000U);
  }

  template <typename Value>
  static Ints place(std::uint32_t mask, int vector, const Value* values, std::int64_t& at) {
    Ints placed{};
#pragma GCC unroll 4
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto present = static_cast<int>((mask >> ((vector * kLanes) + lane)) & 1U);
      placed[lane] = values[at] * present;
      at += present;
    }
    return placed;
  }

  template <DType kType>
  static Floats convert(Bits halves) {
    if constexpr (kType == DType::kBFloat16) return reinterpret_cast<Floats>(halves << 16);
    constexpr std::int32_t kSmallestNormal = 0x0400;
    constexpr std::int32_t kInfinity = 0x7C00;
    // Added once it changes the exponent's bias; twice, it takes the highest exponent to float's highest.
    constexpr std::int32_t kRebias = (127 - 15) << 23;
    const auto magnitude = reinterpret_cast<Ints>(halves & 0x7FFF);
    const Ints normal = (magnitude << 13) + kRebias + ((magnitude >= kInfinity) & kRebias);
    const auto subnormal = reinterpret_cast<Ints>(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
    const auto widened = reinterpret_cast<Bits>(magnitude < kSmallestNormal ? subnormal : normal);
    return reinterpret_cast<Floats>(widened | ((halves & 0x8000) << 16));
  }
};

}  // namespace

constinit const Kernels kPortableKernels = kKernelsOf<Portable>;

}  // namespace halfweight::cpu
