#include "base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <limits>

#include "base/control_groups.h"
#include "base/portable.h"
#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();

/// The names of files and keys in one version of control groups.
struct Hierarchy {
  std::string_view limit;
  std::string_view usage;
  std::string_view stat_prefix;
};
constexpr Hierarchy kVersion1{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"};
constexpr Hierarchy kVersion2{"memory.max", "memory.current", ""};

std::int64_t room_in_group(const fs::path& group, const Hierarchy& hierarchy) {
  const auto limit = read_number(group / hierarchy.limit);
  if (!limit) return kUnlimited;
  std::int64_t used = read_number(group / hierarchy.usage).value_or(0);
  // The usage includes the page cache, the checkpoint's too, which the kernel gives up on demand.
  for (const char* list : {"active_file ", "inactive_file "}) {
    used -= read_number(group / "memory.stat", text(hierarchy.stat_prefix, list)).value_or(0);
  }
  return *limit - std::clamp<std::int64_t>(used, 0, *limit);
}

std::int64_t room_in_groups(const fs::path& root) {
  std::int64_t room = kUnlimited;
  for (const auto& [folder, version] : control_groups("memory", root)) {
    room = std::min(room, room_in_group(folder, version == 1 ? kVersion1 : kVersion2));
  }
  return room;
}

std::size_t whole_pages(std::size_t bytes) {
  return round_up<std::size_t>(std::max<std::size_t>(bytes, 1), sysconf(_SC_PAGESIZE));
}

}  // namespace

std::int64_t free_memory(const fs::path& root) {
  const auto kilobytes = read_number(root / "proc/meminfo", "MemAvailable:");
  return std::min<std::int64_t>(kilobytes ? *kilobytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
                                room_in_groups(root));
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
