#include "base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/control_groups.h"
#include "base/portable.h"
#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

std::size_t whole_pages(std::size_t bytes) {
  return round_up<std::size_t>(std::max<std::size_t>(bytes, 1), sysconf(_SC_PAGESIZE));
}

}  // namespace

std::int64_t free_memory(const std::filesystem::path& root) {
  const auto kilobytes = read_number(root / "proc/meminfo", "MemAvailable:");
  std::int64_t room = kilobytes ? *kilobytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto& [folder, version] : control_groups("memory", root)) {
    const auto limit = read_number(folder / (version == 1 ? "memory.limit_in_bytes" : "memory.max"));
    if (!limit) continue;
    std::int64_t used = read_number(folder / (version == 1 ? "memory.usage_in_bytes" : "memory.current")).value_or(0);
    // The usage includes the page cache, the checkpoint's too, which the kernel gives up on demand.
    for (const char* list : {"active_file ", "inactive_file "}) {
      used -= read_number(folder / "memory.stat", text(version == 1 ? "total_" : "", list)).value_or(0);
    }
    room = std::min(room, *limit - std::clamp<std::int64_t>(used, 0, *limit));
  }
  return room;
}

void require_memory(std::int64_t bytes, std::string_view what, std::string_view remedy) {
  const std::int64_t available = free_memory();
  if (bytes <= available) return;
  throw OutOfMemory(text("not enough memory for ", what, ": ", size_text(bytes), " needed, ", size_text(available),
                         " free; ", remedy));
}

void Unmap::operator()(void* address) const { munmap(address, bytes); }

Mapping map_zeros(std::size_t bytes, [[maybe_unused]] Paging paging) {
  bytes = whole_pages(bytes);
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    throw OutOfMemory(
        text("cannot reserve ", size_text(static_cast<std::int64_t>(bytes)),
             " of memory; raise the address space limit (ulimit -v), or use a smaller model or KV cache"));
  }
#ifdef MADV_HUGEPAGE
  madvise(address, bytes, paging == Paging::kHuge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  return {address, Unmap{bytes}};
}

void shrink_mapping(Mapping& mapping, std::size_t bytes) {
  std::size_t& mapped = mapping.get_deleter().bytes;
  bytes = whole_pages(bytes);
  if (bytes < mapped && munmap(static_cast<std::byte*>(mapping.get()) + bytes, mapped - bytes) == 0) mapped = bytes;
}

}  // namespace halfweight
