#pragma once

#include <cstdint>
#include <functional>

namespace halfweight {

/// The number of threads that `parallel_for` uses.
int thread_count();

/// Calls `body(i)` for each i below `count`, on all threads and in no fixed order. Rethrows the exception of the
/// lowest i that threw.
void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& body);

}  // namespace halfweight
