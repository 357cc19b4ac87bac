#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/table.h"

namespace halfweight::cpu {
namespace {

/// The compiler's generic vectors, which become NEON or SSE2.
struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Bits = std::uint32_t __attribute__((vector_size(16)));
  using Ints = std::int32_t __attribute__((vector_size(16)));
  using Halves = Half __attribute__((vector_size(8)));
  static constexpr std::int64_t kLanes = 4;
  static constexpr int kTileRows = 2;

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
    Bits halves{};
#pragma GCC unroll 4
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::uint32_t present = (mask >> ((vector * kLanes) + lane)) & 1U;
      halves[lane] = values[at] * present;
      at += present;
    }
    return convert<kType>(halves);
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
