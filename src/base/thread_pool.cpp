#include "base/thread_pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

namespace halfweight {
namespace {

using std::chrono::microseconds;

/// How long an idle worker spins, which covers the gap between two steps of a model, and how often it yields meanwhile.
constexpr microseconds kWorkerSpin(1000);
constexpr microseconds kYieldInterval(20);
/// A yield that takes this long has let another thread run.
constexpr microseconds kContendedYield(200);
/// After such a yield, the worker sleeps between loops for this long, and does not spin.
constexpr microseconds kPauseInSpinning(20'000);
/// The caller spins for as long as it has worked on the loop itself, within these bounds. A worker that takes longer
/// has probably been preempted, so the caller sleeps and frees its processor for it.
constexpr microseconds kShortestCallerSpin(30);
constexpr microseconds kLongestCallerSpin(2000);

thread_local bool running_tasks = false;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

// A condition variable would make the caller wait for any preempted worker that holds its mutex.
// NOLINTBEGIN(cppcoreguidelines-pro-type-vararg): the C library has no other way to this system call.

/// Sleeps if `word` is `expected`, until it is woken. It may also return without cause.
void sleep_on(std::atomic<std::uint32_t>& word, std::uint32_t expected) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, expected, nullptr, nullptr, 0);
}

void wake(std::atomic<std::uint32_t>& word, int threads) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, threads, nullptr, nullptr, 0);
}

// NOLINTEND(cppcoreguidelines-pro-type-vararg)

/// Returns whether `is_ready` became true before the deadline.
template <typename Condition>
bool spin_until(Clock::time_point deadline, const Condition& is_ready) {
  constexpr int kLooksPerClockReading = 16;
  do {
    for (int i = 0; i < kLooksPerClockReading; ++i) {
      if (is_ready()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  } while (Clock::now() < deadline);
  return false;
}

/// Spins until `is_ready`, unless it is too early for `next_spin`. Postpones that if the processor is wanted.
template <typename Condition>
bool spin_politely(Clock::time_point& next_spin, const Condition& is_ready) {
  const Clock::time_point start = Clock::now();
  for (Clock::time_point now = start; now >= next_spin && now < start + kWorkerSpin;) {
    if (spin_until(now + kYieldInterval, is_ready)) return true;
    const Clock::time_point before = Clock::now();
    std::this_thread::yield();
    now = Clock::now();
    if (now - before >= kContendedYield) next_spin = now + kPauseInSpinning;
  }
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int workers, bool spins) : spins_(spins) {
  workers_.reserve(workers);
  try {
    while (std::ssize(workers_) < workers) workers_.emplace_back([this] { work(); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the threads that did start do all the tasks.
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  wake_workers(std::ssize(workers_));
  for (std::thread& worker : workers_) worker.join();
}

bool ThreadPool::in_task() { return running_tasks; }

void ThreadPool::run(std::int64_t count, const Body& body, StartTeam team) {
  const Clock::time_point start = Clock::now();
  body_ = &body;
  count_ = count;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_ = count;
  wake_workers(count - 1);
  if (team != nullptr) team([](void* pool) { static_cast<ThreadPool*>(pool)->run_tasks(); }, this, 0, 0);
  run_tasks();
  if (unfinished_ > 0)
    await_tasks(std::clamp<Clock::duration>(Clock::now() - start, kShortestCallerSpin, kLongestCallerSpin));
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::work() {
  const auto is_needed = [this] { return unclaimed_ > 0 || stopping_; };
  Clock::time_point next_spin = spins_ ? Clock::time_point::min() : Clock::time_point::max();
  while (!stopping_) {
    run_tasks();
    if (spin_politely(next_spin, is_needed)) continue;
    // Either this thread sees the new tasks, or the caller sees the sleeper and changes `alarms_`.
    const std::uint32_t alarms = alarms_;
    ++sleepers_;
    if (!is_needed()) sleep_on(alarms_, alarms);
    --sleepers_;
  }
}

void ThreadPool::run_tasks() {
  std::int64_t finished = 0;
  running_tasks = true;
  for (std::int64_t left = unclaimed_--; left > 0; left = unclaimed_--, ++finished) {
    const std::int64_t task = count_ - left;
    try {
      (*body_)(task);
    } catch (...) {
      const std::scoped_lock lock(failure_mutex_);
      if (!failure_ || task < failed_task_) {
        failure_ = std::current_exception();
        failed_task_ = task;
      }
    }
  }
  running_tasks = false;
  const bool ends_loop = finished > 0 && unfinished_.fetch_sub(finished) == finished;
  if (ends_loop && caller_sleeps_.exchange(0) == 1) wake(caller_sleeps_, 1);
}

void ThreadPool::wake_workers(std::int64_t count) {
  const auto threads = static_cast<int>(std::min<std::int64_t>(count, sleepers_));
  if (threads <= 0) return;
  ++alarms_;
  wake(alarms_, threads);
}

void ThreadPool::await_tasks(Clock::duration spin) {
  const auto is_done = [this] { return unfinished_ == 0; };
  if (spins_ && spin_until(Clock::now() + spin, is_done)) return;
  for (caller_sleeps_ = 1; !is_done(); caller_sleeps_ = 1) sleep_on(caller_sleeps_, 1);
  caller_sleeps_ = 0;
}

}  // namespace halfweight
