// How kernels are timed, and on what data.
#pragma once

#include <algorithm>
#include <functional>
#include <random>
#include <type_traits>

#include "backend/gpu/runtime/context.h"
#include "base/half.h"

namespace halfweight::gpu {

/// Captures `call(0)` to `call(calls - 1)` as one graph, and returns the median microseconds per call over its replays.
double time_calls(int calls, Stream stream, const std::function<void(int)>& call);

/// Calls rotate through this many copies of what they read, which add up to several times the L2 cache.
inline int copies_of(std::int64_t bytes) {
  constexpr std::int64_t kRotatedBytes = std::int64_t{256} << 20U;
  constexpr int kMaxCopies = 512;
  return static_cast<int>(std::clamp<std::int64_t>(ceil_div(kRotatedBytes, bytes), 2, kMaxCopies));
}

/// Fills a buffer of `float` or `Half` with normal values, and waits. Zeros would draw less power, and so run faster.
template <typename T>
void fill_randomly(const DeviceBuffer<T>& buffer, DType dtype, Stream stream) {
  constexpr std::size_t kPeriod = 65521;  // A prime, so that rows of any width differ.
  std::minstd_rand random(1);
  std::normal_distribution<float> normal;
  std::vector<T> values(std::min(kPeriod, buffer.size()));
  for (T& value : values) value = std::is_same_v<T, Half> ? to_half(normal(random), dtype) : normal(random);
  copy(buffer.data(), values.data(), values.size(), stream);
  for (std::size_t done = values.size(); done < buffer.size(); done *= 2) {
    copy(buffer.data() + done, buffer.data(), std::min(done, buffer.size() - done), stream);
  }
  synchronize(stream);
}

}  // namespace halfweight::gpu
