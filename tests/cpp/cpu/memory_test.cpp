#include "base/memory.h"

#include <gtest/gtest.h>

#include "base/control_groups.h"
#include "support/fake_root.h"

namespace halfweight::test {
namespace {

class FreeMemory : public FakeRoot {
 protected:
  FreeMemory() { put("proc/meminfo", "MemTotal:  9000 kB\nMemFree:  10 kB\nMemAvailable:   1000 kB\n"); }

  [[nodiscard]] std::int64_t free_memory() const { return halfweight::free_memory(root()); }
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

using CpuQuota = FakeRoot;

TEST_F(CpuQuota, IsTheTightestAmongTheAncestorsRoundedUp) {
  EXPECT_EQ(processors_in_quota(root()), std::nullopt);
  put("proc/self/cgroup", "0::/outer/inner\n");
  put("sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
  EXPECT_EQ(processors_in_quota(root()), std::nullopt);
  put("sys/fs/cgroup/outer/cpu.max", "250000 100000\n");
  put("sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(processors_in_quota(root()), 3);
}

TEST_F(CpuQuota, IsFoundInAContainerOfTheFirstVersion) {
  put("proc/self/cgroup", "6:cpuset:/other\n4:cpu,cpuacct:/docker/hidden\n0::/\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(processors_in_quota(root()), std::nullopt);
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(processors_in_quota(root()), 1);
}

}  // namespace
}  // namespace halfweight::test
