// The decoder of a codec's strips.
#pragma once

#include <type_traits>

#include "backend/gpu/linear/slot_decoder.cuh"
#include "backend/gpu/linear/word_decoder.cuh"

namespace halfweight::gpu {

template <format::Codec C, DType T>
using StripDecoder = std::conditional_t<format::has_slots(C), SlotDecoder<C>, WordDecoder<C, T>>;

}  // namespace halfweight::gpu
