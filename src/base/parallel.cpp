#include "base/parallel.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <strings.h>

#include <algorithm>
#include <memory>
#include <sstream>
#include <thread>

#include "base/control_groups.h"
#include "base/text.h"
#include "base/thread_pool.h"

namespace halfweight {
namespace {

constexpr int kMostThreads = 4096;

/// Each thread that runs loops has its own workers, so one thread's loop never waits for another's.
struct CallerState {
  std::unique_ptr<ThreadPool> pool;
  /// How many `ProgramThreads` objects exist on this thread.
  int program_scopes = 0;
  bool is_forked = false;
};
thread_local CallerState caller;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

/// A forked child inherits no threads. It cannot join the workers, so it abandons their pool, and starts another.
void forget_threads() {
  [[maybe_unused]] const ThreadPool* abandoned = caller.pool.release();
  caller.is_forked = true;
}
[[gnu::constructor]] void forget_threads_in_children() { pthread_atfork(nullptr, nullptr, forget_threads); }

/// The entry points of the program's OpenMP runtime. GNU's, LLVM's and Intel's all have both.
struct OpenMp {
  ThreadPool::StartTeam start_team = reinterpret_cast<ThreadPool::StartTeam>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  int (*team_size)() = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_max_threads"));
};

/// The runtime whose threads this thread's loops borrow now, or null. See `ProgramThreads`.
const OpenMp* borrowed_runtime() {
  // In a forked child, GNU OpenMP would wait for ever for the parent's threads.
  if (caller.program_scopes == 0 || caller.is_forked) return nullptr;
  static const OpenMp runtime;
  return runtime.start_team != nullptr && runtime.team_size != nullptr ? &runtime : nullptr;
}

int usable_processors() {
  cpu_set_t allowed;
  const int processors = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                             ? CPU_COUNT(&allowed)
                             : static_cast<int>(std::thread::hardware_concurrency());
  return std::min(processors, processors_in_quota().value_or(processors));
}

}  // namespace

int thread_count() {
  if (const OpenMp* runtime = borrowed_runtime()) return runtime->team_size();
  static const int count = [] {
    int asked = 0;
    std::istringstream(environment("OMP_NUM_THREADS")) >> asked;  // Of a list such as "4,2", the first number counts.
    return std::clamp(asked > 0 ? asked : usable_processors(), 1, kMostThreads);
  }();
  return count;
}

void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& body) {
  if (count <= 1 || thread_count() == 1 || ThreadPool::in_task()) {
    for (std::int64_t i = 0; i < count; ++i) body(i);
    return;
  }
  if (const OpenMp* runtime = borrowed_runtime()) return ThreadPool(0, false).run(count, body, runtime->start_team);
  std::unique_ptr<ThreadPool>& pool = caller.pool;
  if (!pool) {
    const bool spins = strcasecmp(environment("OMP_WAIT_POLICY").c_str(), "passive") != 0;
    pool = std::make_unique<ThreadPool>(thread_count() - 1, spins);
  }
  pool->run(count, body);
}

ProgramThreads::ProgramThreads() { ++caller.program_scopes; }
ProgramThreads::~ProgramThreads() { --caller.program_scopes; }

}  // namespace halfweight
