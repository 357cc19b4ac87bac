// Brings four channels of one token's residual stream up to date, and normalizes them.
#pragma once

#include "backend/gpu/linear/reduce.cuh"
#include "backend/gpu/ops/ops.h"
#include "backend/gpu/ptx/bits.cuh"

namespace halfweight::gpu {

// A 4096-row matrix on 132 SMs has up to ten partial sums.
inline constexpr int kAddendDepth = 10;

__device__ inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ inline float4 splat(float value) { return {value, value, value, value}; }

__device__ inline float4 table_row(const NormArguments& args, const Half* table, int row, int channel) {
  const auto values = *reinterpret_cast<const ushort4*>(row_at(table, row, pitch_of(args.hidden_size)) + channel);
  return {widen_half(values.x, args.dtype), widen_half(values.y, args.dtype), widen_half(values.z, args.dtype),
          widen_half(values.w, args.dtype)};
}

__device__ inline float4 embed(const NormArguments& args, int token, int channel) {
  const TokenRow row = args.rows[token];
  float4 value{};
  if (args.embeddings != nullptr) value += table_row(args, args.embeddings, token_id(row, args.last_drawn), channel);
  if (args.positions != nullptr) value += table_row(args, args.positions, row.position, channel);
  return value;
}

/// `await` returns once the addend is there, or in a chain nearly so. `sums.total(which, part)` adds up one part from
/// each warp that has the token; `which` is 0 for the values and 1 for their squares.
template <bool Chained, typename Sums, typename Await>
__device__ __forceinline__ void normalize(const NormArguments& args, int row, int channel, Sums& sums,
                                          const Await& await) {
  const int pitch = pitch_of(args.hidden_size);
  const bool active = channel < pitch;
  const int token = args.queries == nullptr ? row : args.queries[row].row;
  auto* stream = reinterpret_cast<float4*>(row_at(args.stream, token, pitch) + channel);
  Reduction<float4, 1, kAddendDepth, Chained> addend;
  if (active && args.addend.data != nullptr) addend.locate(0, args.addend, token, channel);
  const auto own = [&](const float* vector) {
    return active && vector != nullptr ? *reinterpret_cast<const float4*>(vector + channel) : float4{};
  };
  const float4 weight = own(args.weight);
  const float4 bias = own(args.bias);
  const float share = 1 / static_cast<float>(args.hidden_size);

  await();
  float4 value{};
  if (active) value = args.rows != nullptr ? embed(args, token, channel) : __ldcg(stream);
  addend.finish(args.addend);
  __syncwarp();
  value += addend[0];

  const auto total = [&](int which, float4 terms) {
    return sums.total(which, warp_total(terms.x + terms.y + terms.z + terms.w));
  };
  float4 normed = value;
  if (args.bias != nullptr) {
    const float mean = total(0, value) * share;
    const auto shift = [&](int i) { return channel + i < args.hidden_size ? -mean : 0; };
    normed += {shift(0), shift(1), shift(2), shift(3)};
  }
  if (args.weight != nullptr) {
    const float squares = total(1, normed * normed);
    // An overflowed sum would give a scale of zero, and hide the overflow from the logits.
    normed = normed * splat(isinf(squares) ? squares : rsqrtf((squares * share) + args.epsilon)) * weight;
    normed += bias;
  }
  if (!active) return;
  if (args.queries == nullptr) *stream = args.replaces_stream ? normed : value;
  if (args.out == nullptr) return;
  *reinterpret_cast<uint2*>(row_at(args.out, row, pitch) + channel) = pack_halves(normed, args.dtype);
}

}  // namespace halfweight::gpu
