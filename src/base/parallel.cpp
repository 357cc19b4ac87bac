#include "base/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <exception>

namespace halfweight {
namespace {

// A forked child would wait forever for the threads of GNU OpenMP's pool, which it does not inherit. So the pool ends
// before a fork, and each process starts another when it needs one.
void end_pool() { omp_pause_resource_all(omp_pause_hard); }
[[gnu::constructor]] void end_pool_before_forks() { pthread_atfork(end_pool, nullptr, nullptr); }

}  // namespace

int thread_count() { return omp_get_max_threads(); }

void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& body) {
  std::exception_ptr failure;
  std::int64_t failed_at = count;
#pragma omp parallel for schedule(dynamic) if (count > 1)
  for (std::int64_t i = 0; i < count; ++i) {
    try {
      body(i);
    } catch (...) {
#pragma omp critical
      if (i < failed_at) {
        failed_at = i;
        failure = std::current_exception();
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace halfweight
