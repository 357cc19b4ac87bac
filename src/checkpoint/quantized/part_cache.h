#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>

#include "checkpoint/encodings/encodings.h"

namespace halfweight {

/// Holds the most recently used parts whole in memory.
///
/// A few rows of a transposed matrix are a few bytes from each of thousands of places in its file. Reading the matrix
/// once and serving every range of rows from memory avoids a system call for each of those places.
class PartCache {
 public:
  /// The bytes of `part`, which must stay at its address. Threads that ask for the same part share the reading of it.
  std::shared_ptr<const std::byte> read(const Part& part);

 private:
  class Entry;
  std::shared_ptr<Entry> find_or_add(const Part& part);

  std::mutex mutex_;
  /// The most recently used entry is last.
  std::deque<std::shared_ptr<Entry>> entries_;
};

}  // namespace halfweight
