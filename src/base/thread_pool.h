// A pool of threads that run one caller's parallel loops, and that yield when other programs want the processors.
//
// There is no barrier. The caller and the workers claim tasks from one counter, and the caller waits only for tasks
// that were claimed, so a worker that the system has not scheduled delays nobody. Between loops a worker spins briefly,
// since a model's loops follow each other within microseconds. While it spins it offers its processor to others, and if
// one takes it, the worker sleeps between loops for a while.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/interface.h"

namespace halfweight {

class ThreadPool : Immovable {
 public:
  using Body = std::function<void(std::int64_t)>;
  /// Calls `work(data)` on each thread of a team that is not the pool's, and returns when all have returned. This is
  /// the type of OpenMP's `GOMP_parallel`, for which 0 threads is the default count.
  using StartTeam = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

  /// Starts as many of the workers as the system allows. Without `spins`, a thread that has to wait sleeps at once.
  ThreadPool(int workers, bool spins);
  ~ThreadPool();

  /// Implements `parallel_for`. Call it from one thread at a time, and not from a task. A `team` joins in the work.
  void run(std::int64_t count, const Body& body, StartTeam team = nullptr);

  /// Whether the calling thread is running a task of any pool.
  static bool in_task();

 private:
  static constexpr std::size_t kCacheLine = 64;

  void work();
  void run_tasks();
  void wake_workers(std::int64_t count);
  void await_tasks(Clock::duration spin);

  /// The current loop. A thread may read these once it has claimed a task.
  const Body* body_ = nullptr;
  std::int64_t count_ = 0;
  bool spins_;
  std::vector<std::thread> workers_;

  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::int64_t failed_task_ = 0;

  /// The number of tasks that no thread has claimed. Each attempt to claim one lowers it, so it can be negative.
  alignas(kCacheLine) std::atomic<std::int64_t> unclaimed_ = 0;
  std::atomic<bool> stopping_ = false;

  alignas(kCacheLine) std::atomic<std::int64_t> unfinished_ = 0;
  /// The caller sleeps on this word while it is 1.
  std::atomic<std::uint32_t> caller_sleeps_ = 0;

  /// Workers sleep on this word, which changes to wake them.
  alignas(kCacheLine) std::atomic<std::uint32_t> alarms_ = 0;
  std::atomic<int> sleepers_ = 0;
};

}  // namespace halfweight
