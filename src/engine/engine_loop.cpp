// The loop's thread alone touches the scheduler and the back end. Callers leave it commands and take its outputs under
// one mutex, which is never held during a step. A second thread, the watchdog, stops the loop if a step is stuck.
#include "halfweight/engine_loop.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <ctime>
#include <exception>
#include <functional>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <utility>

#include "base/clock.h"
#include "engine/loading.h"
#include "engine/mask_wait.h"
#include "engine/outbox.h"
#include "engine/validation.h"

namespace halfweight {
namespace {

constexpr const char* kForked =
    "this process was forked from the one that loaded the engine, and does not have its thread; load the model after "
    "the fork, or start the process with 'spawn'";

/// Returns a running thread's CPU time, or the wall time if the system does not tell, so that the thread seems busy.
Clock::duration cpu_time(pthread_t thread) {
  clockid_t clock{};
  timespec time{};
  if (pthread_getcpuclockid(thread, &clock) != 0 || clock_gettime(clock, &time) != 0)
    return Clock::now().time_since_epoch();
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

class EngineLoop::Impl {
 public:
  explicit Impl(LoadedModel model)
      : model_(std::move(model)), scheduler_(*model_.backend, model_.scheduling), metrics_(scheduler_.metrics()) {}

 private:
  friend class EngineLoop;
  using Command = std::function<void()>;

  /// Whether this process is a fork of the one that has the threads. The mutex may then be locked for ever.
  [[nodiscard]] bool is_forked() const { return getpid() != process_; }

  /// Call it with the mutex held.
  void send(Command command) {
    commands_.push_back(std::move(command));
    news_.notify_one();
  }

  void run() {
    try {
      for (MaskWait wait; run_commands(wait);) {
        const auto start = Clock::now();
        watched_step_ = ++steps_;
        report(scheduler_.step());
        watched_step_ = 0;
        wait = MaskWait(start, Clock::now());
      }
    } catch (const std::exception& error) {
      stop(error.what());
    }
    watched_step_ = ++steps_;  // Freeing the device waits for the steps that are still in flight.
    model_.backend.reset();
    const std::scoped_lock lock(mutex_);
    ended_ = true;
    ending_.notify_one();
  }

  /// The watchdog's thread. It runs until the loop's thread has ended or is stuck.
  void watch(pthread_t loop_thread) {
    StallDetector detector(model_.stall_limits);
    std::unique_lock lock(mutex_);
    while (!ending_.wait_for(lock, detector.interval(), [this] { return ended_.load(); })) {
      if (detector.is_stuck({.step = watched_step_,
                             .awaits_device = scheduler_.awaits_device(),
                             .cpu_time = cpu_time(loop_thread)})) {
        lock.unlock();
        return stop(text("a step on ", model_.info.device_name, " has been stuck for ",
                         std::chrono::round<std::chrono::seconds>(detector.age()).count(),
                         " s; restart the process, and check the device and its driver"));
      }
    }
  }

  /// Runs commands until a step is due, which may wait a little for masks. Returns false to stop the loop.
  bool run_commands(MaskWait& wait) {
    const auto has_news = [this] { return !commands_.empty() || failure_.has_value(); };
    const auto next_deadline = [&] {
      const Scheduler::LateDraws late = scheduler_.late_draws();
      if (late.samples == 0) return scheduler_.awaits_masks() ? wait.before_step(Clock::now()) : std::nullopt;
      if (late.without_mask == 0) return MaskWait::Deadline{};
      return wait.before_late_draws(Clock::now(), late.device_works, late.without_mask, late.samples);
    };
    MaskWait::Deadline deadline = next_deadline();
    do {
      std::unique_lock lock(mutex_);
      if (scheduler_.stalled()) {
        news_.wait(lock, has_news);
      } else if (deadline) {
        news_.wait_until(lock, *deadline, has_news);
      }
      if (failure_) return false;
      const std::vector<Command> commands = std::exchange(commands_, {});
      lock.unlock();
      for (const Command& command : commands) command();
      deadline = next_deadline();
    } while (deadline);
    return true;
  }

  void report(std::vector<Output> outputs) {
    const std::scoped_lock lock(mutex_);
    if (failure_) return;
    metrics_ = scheduler_.metrics();
    metrics_.waiting += static_cast<int>(next_id_ - received_);
    for (Output& output : outputs) {
      const auto request = unfinished_.find(output.request);
      if (request == unfinished_.end()) continue;
      const RequestId group = request->second;
      if (output.finish_reason != FinishReason::kNone) unfinished_.erase(request);
      outbox_.put(group, std::move(output));
    }
  }

  void stop(const std::string& cause) {
    const std::scoped_lock lock(mutex_);
    if (failure_) return;
    failure_ = cause;
    for (const auto& [request, group] : std::exchange(unfinished_, {})) {
      outbox_.put(group, {.request = request, .finish_reason = FinishReason::kError, .error = cause});
    }
    commands_.clear();
    metrics_.waiting = metrics_.running = metrics_.used_pages = metrics_.cached_pages = 0;
    news_.notify_one();
  }

  LoadedModel model_;
  Scheduler scheduler_;
  /// How many requests the scheduler has been given.
  RequestId received_ = 0;
  /// How many steps have begun, and the number of the one in progress, or 0.
  std::uint64_t steps_ = 0;
  std::atomic<std::uint64_t> watched_step_ = 0;
  pid_t process_ = getpid();

  std::mutex mutex_;
  std::condition_variable news_;
  std::vector<Command> commands_;
  RequestId next_id_ = 0;
  /// Maps each unfinished request to its group, which is named by the id of its first request.
  std::unordered_map<RequestId, RequestId> unfinished_;
  Outbox outbox_;
  EngineMetrics metrics_;
  std::optional<std::string> failure_;
  /// Whether the loop's thread has freed the device.
  std::atomic<bool> ended_ = false;
  std::condition_variable ending_;

  std::once_flag closed_;
  std::thread thread_;
  std::thread watchdog_;
};

EngineLoop::EngineLoop(LoadedModel&& model) : impl_(std::make_shared<Impl>(std::move(model))) {
  // The loop's thread shares the ownership of `impl_`, since a stuck thread outlives its `EngineLoop`.
  impl_->thread_ = std::thread(&Impl::run, impl_);
  try {
    impl_->watchdog_ = std::thread(&Impl::watch, impl_.get(), impl_->thread_.native_handle());
  } catch (const std::system_error&) {
    impl_->stop("the engine could not start its threads");
    impl_->thread_.join();
    throw;
  }
}

EngineLoop::~EngineLoop() {
  // A forked child must leave the parent's threads and device alone, so it leaks a reference to its copy of them.
  if (impl_->is_forked()) static_cast<void>(new (std::nothrow) std::shared_ptr<Impl>(impl_));
  close();
}

const EngineInfo& EngineLoop::info() const { return impl_->model_.info; }
int EngineLoop::descriptor() const { return impl_->outbox_.descriptor(); }

EngineMetrics EngineLoop::metrics() const {
  if (impl_->is_forked()) return {};
  const std::scoped_lock lock(impl_->mutex_);
  return impl_->metrics_;
}

std::optional<std::string> EngineLoop::failure() const {
  if (impl_->is_forked()) return kForked;
  const std::scoped_lock lock(impl_->mutex_);
  return impl_->failure_;
}

RequestId EngineLoop::add(std::span<const Request> requests) {
  Impl& loop = *impl_;
  if (loop.is_forked()) throw EngineDead(kForked);
  CheckedRequests checked = checked_requests(requests, info());
  const std::int64_t count = count_completions(checked);
  const std::scoped_lock lock(loop.mutex_);
  if (loop.failure_) throw EngineDead(*loop.failure_);
  const RequestId first = std::exchange(loop.next_id_, loop.next_id_ + count);
  loop.send([&loop, first, count, group = std::move(checked)] {
    loop.scheduler_.add(first, group);
    loop.received_ += count;
  });
  for (RequestId id = first; id < first + count; ++id) loop.unfinished_.emplace(id, first);
  loop.metrics_.waiting += static_cast<int>(count);
  return first;
}

void EngineLoop::abort(RequestId request) {
  if (impl_->is_forked()) return;
  const std::scoped_lock lock(impl_->mutex_);
  if (impl_->unfinished_.erase(request) > 0)
    impl_->send(std::bind_front(&Scheduler::remove, &impl_->scheduler_, request));
}

void EngineLoop::allow(RequestId request, std::span<const std::uint32_t> mask) {
  if (impl_->is_forked()) return;
  Impl::Command command = [&scheduler = impl_->scheduler_, request, words = checked_mask(mask, info())]() mutable {
    scheduler.allow(request, std::move(words));
  };
  const std::scoped_lock lock(impl_->mutex_);
  if (impl_->unfinished_.contains(request)) impl_->send(std::move(command));
}

std::vector<Output> EngineLoop::take(std::size_t limit) {
  if (impl_->is_forked()) return {};
  const std::scoped_lock lock(impl_->mutex_);
  return impl_->outbox_.take(limit);
}

void EngineLoop::close() {
  if (impl_->is_forked()) return;
  std::call_once(impl_->closed_, [&loop = *impl_] {
    loop.stop("the engine was shut down");
    loop.watchdog_.join();
    loop.ended_ ? loop.thread_.join() : loop.thread_.detach();
  });
}

}  // namespace halfweight
