// libFuzzer's interface, and what both fuzzers need to make inputs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);
std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size, unsigned seed);
std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);
}
// NOLINTEND(readability-identifier-naming)

namespace halfweight::fuzz {

/// A mutator starts from a seed once in so many calls, so an empty corpus will do.
inline constexpr unsigned kSeedPeriod = 64;

/// Makes `input` a mutator's result, and returns its size.
inline std::size_t put(std::string_view input, std::uint8_t* data, std::size_t max_size) {
  return input.copy(reinterpret_cast<char*>(data), max_size);
}

/// The start of a safetensors file.
inline std::string with_length(std::string_view header) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)).append(header);
}

}  // namespace halfweight::fuzz
