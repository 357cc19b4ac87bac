#include "checkpoint/quantized/part_cache.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "base/memory.h"
#include "base/portable.h"

namespace halfweight {
namespace {

// The levels, scales and zero points of three matrices, since q, k and v are read as one stack.
constexpr std::size_t kCapacity = 9;
constexpr std::int64_t kChunkBytes = 1 << 20;

}  // namespace

class PartCache::Entry {
 public:
  explicit Entry(const Part& part)
      : part_(&part), size_(part.info.bytes()), bytes_(size_, Paging::kHuge), chunks_(ceil_div(size_, kChunkBytes)) {}

  [[nodiscard]] const Part* part() const { return part_; }

  const std::byte* load() {
    if (!is_whole_) {
      // Each thread first reads chunks that no other has started, and then waits for the rest.
      for (std::int64_t i = next_++; i < std::ssize(chunks_); i = next_++) load_chunk(i);
      for (std::int64_t i = 0; i < std::ssize(chunks_); ++i) load_chunk(i);
      is_whole_ = true;
    }
    return bytes_.data();
  }

 private:
  struct Chunk {
    std::mutex mutex;
    bool is_loaded = false;
  };

  void load_chunk(std::int64_t index) {
    const std::scoped_lock lock(chunks_[index].mutex);
    if (chunks_[index].is_loaded) return;
    const std::int64_t start = index * kChunkBytes;
    part_->read(start / part_->info.type.bytes, std::span(bytes_.data() + start, std::min(kChunkBytes, size_ - start)));
    chunks_[index].is_loaded = true;
  }

  const Part* part_;
  std::int64_t size_;
  /// Faulting in small pages would cost more than all the rest of a read.
  Buffer<std::byte> bytes_;
  std::vector<Chunk> chunks_;
  std::atomic<std::int64_t> next_ = 0;
  std::atomic<bool> is_whole_ = false;
};

std::shared_ptr<PartCache::Entry> PartCache::find_or_add(const Part& part) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = std::ranges::find(entries_, &part, &Entry::part); found != entries_.end()) {
    std::rotate(found, found + 1, entries_.end());
  } else {
    if (entries_.size() == kCapacity) entries_.pop_front();
    entries_.push_back(std::make_shared<Entry>(part));
  }
  return entries_.back();
}

std::shared_ptr<const std::byte> PartCache::read(const Part& part) {
  const std::shared_ptr<Entry> entry = find_or_add(part);
  return {entry, entry->load()};
}

}  // namespace halfweight
