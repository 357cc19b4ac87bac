#include "backend/cpu/memory.h"

#include <gtest/gtest.h>

#include "support/temp_folder.h"

namespace halfweight::test {
namespace {

class FreeMemory : public testing::Test {
 protected:
  FreeMemory() { put("proc/meminfo", "MemTotal:  9000 kB\nMemFree:  10 kB\nMemAvailable:   1000 kB\n"); }

  void put(const std::string& name, std::string_view contents) const {
    std::filesystem::create_directories((root_.path() / name).parent_path());
    write_file(root_.path() / name, contents);
  }
  [[nodiscard]] std::int64_t free_memory() const { return cpu::free_memory(root_.path()); }

 private:
  TempFolder root_;
};

TEST_F(FreeMemory, IsWhatTheSystemHasWithoutALimit) {
  put("proc/self/cgroup", "0::/\n");
  put("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(free_memory(), 1024000);
}

TEST_F(FreeMemory, ObeysAnAncestorAndCountsThePageCacheAsFree) {
  put("proc/self/cgroup", "0::/outer/inner\n");
  put("sys/fs/cgroup/outer/inner/memory.max", "max\n");
  put("sys/fs/cgroup/outer/memory.max", "5000\n");
  put("sys/fs/cgroup/outer/memory.current", "4000\n");
  put("sys/fs/cgroup/outer/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 500\n");
  EXPECT_EQ(free_memory(), 3500);
}

TEST_F(FreeMemory, ObeysAContainerOfTheFirstVersion) {
  put("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/hidden\n0::/\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
  put("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n");
  EXPECT_EQ(free_memory(), 1200);
}

}  // namespace
}  // namespace halfweight::test
