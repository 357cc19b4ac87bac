#pragma once

#include <cstdint>
#include <functional>

#include "base/interface.h"

namespace halfweight {

/// The number of threads that `parallel_for` uses, if this thread calls it now.
int thread_count();

/// Calls `body(i)` for each i below `count`, on all threads and in no fixed order. Rethrows the exception of the
/// lowest i that threw. A call from within a `body` runs on that body's thread alone.
void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& body);

/// While an object of this class exists, this thread's loops run on the program's OpenMP threads, if the program has
/// loaded an OpenMP runtime. Use it for loops that alternate with the program's own, as a layer's do inside PyTorch.
/// OpenMP's threads spin between loops, so they would compete for the processors with a second pool.
class ProgramThreads : Immovable {
 public:
  ProgramThreads();
  ~ProgramThreads();
};

}  // namespace halfweight
