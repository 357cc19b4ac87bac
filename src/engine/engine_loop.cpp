// The loop's thread alone touches the scheduler and the back end. Callers leave it commands and take its outputs under
// one mutex, which is never held during a step.
#include "halfweight/engine_loop.h"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <unordered_set>
#include <utility>

#include "base/clock.h"
#include "engine/loading.h"
#include "engine/outbox.h"
#include "engine/validation.h"

namespace halfweight {
namespace {

// A step may start a little later for the masks that are on their way: by this share of the last step's time, and no
// more than the limit. A GPU is busy with the step before meanwhile.
constexpr int kGraceDivisor = 3;
constexpr Clock::duration kLongestGrace = std::chrono::milliseconds(1);

}  // namespace

class EngineLoop::Impl {
 public:
  explicit Impl(LoadedModel model)
      : model_(std::move(model)),
        scheduler_(*model_.backend, model_.scheduling),
        metrics_(scheduler_.metrics()),
        thread_([this] { run(); }) {}

  [[nodiscard]] const EngineInfo& info() const { return model_.info; }
  [[nodiscard]] int descriptor() const { return outbox_.descriptor(); }

  [[nodiscard]] EngineMetrics metrics() const {
    const std::scoped_lock lock(mutex_);
    return metrics_;
  }

  [[nodiscard]] std::optional<std::string> failure() const {
    const std::scoped_lock lock(mutex_);
    return failure_;
  }

  RequestId add(std::span<const Request> requests) {
    std::vector<Request> completions = checked_completions(requests, info());
    const std::scoped_lock lock(mutex_);
    if (failure_) throw EngineDead(*failure_);
    const RequestId first = next_id_;
    for (Request& completion : completions) {
      send([this, id = next_id_, request = std::move(completion)]() mutable {
        scheduler_.add(id, std::move(request.prompt), std::move(request.params));
        ++received_;
      });
      unfinished_.insert(next_id_++);
      ++metrics_.waiting;
    }
    return first;
  }

  void abort(RequestId request) {
    const std::scoped_lock lock(mutex_);
    if (unfinished_.erase(request) > 0) send([this, request] { scheduler_.remove(request); });
  }

  void allow(RequestId request, std::span<const std::uint32_t> mask) {
    Command command = [this, request, words = checked_mask(mask, info())]() mutable {
      scheduler_.allow(request, std::move(words));
    };
    const std::scoped_lock lock(mutex_);
    if (unfinished_.contains(request)) send(std::move(command));
  }

  std::vector<Output> take() {
    const std::scoped_lock lock(mutex_);
    return outbox_.take();
  }

  void close() {
    std::call_once(closed_, [this] {
      stop("the engine was shut down");
      thread_.join();
      model_.backend.reset();
    });
  }

 private:
  using Command = std::function<void()>;

  /// The mutex is held.
  void send(Command command) {
    commands_.push_back(std::move(command));
    news_.notify_one();
  }

  void run() {
    try {
      Clock::duration grace{};
      while (obey(Clock::now() + grace)) {
        const auto start = Clock::now();
        report(scheduler_.step());
        grace = std::min((Clock::now() - start) / kGraceDivisor, kLongestGrace);
      }
    } catch (const std::exception& error) {
      stop(error.what());
    }
  }

  /// Carries out commands until a step is due, waiting for masks no longer than the deadline. False: stop.
  bool obey(Clock::time_point deadline) {
    const auto has_news = [this] { return !commands_.empty() || failure_.has_value(); };
    do {
      const bool awaits_masks = scheduler_.awaits_masks();
      std::unique_lock lock(mutex_);
      if (scheduler_.stalled()) {
        news_.wait(lock, has_news);
      } else if (awaits_masks) {
        news_.wait_until(lock, deadline, has_news);
      }
      if (failure_) return false;
      const std::vector<Command> commands = std::exchange(commands_, {});
      lock.unlock();
      for (const Command& command : commands) command();
    } while (scheduler_.awaits_masks() && Clock::now() < deadline);
    return true;
  }

  void report(std::vector<Output> outputs) {
    const std::scoped_lock lock(mutex_);
    if (failure_) return;
    metrics_ = scheduler_.metrics();
    metrics_.waiting += static_cast<int>(next_id_ - received_);
    for (Output& output : outputs) {
      if (!unfinished_.contains(output.request)) continue;
      if (output.finish_reason != FinishReason::kNone) unfinished_.erase(output.request);
      outbox_.put(std::move(output));
    }
  }

  void stop(const std::string& cause) {
    const std::scoped_lock lock(mutex_);
    if (failure_) return;
    failure_ = cause;
    for (const RequestId request : std::exchange(unfinished_, {})) {
      outbox_.put({.request = request, .finish_reason = FinishReason::kError, .error = cause});
    }
    commands_.clear();
    metrics_.waiting = metrics_.running = metrics_.used_pages = metrics_.cached_pages = 0;
    news_.notify_one();
  }

  LoadedModel model_;
  Scheduler scheduler_;
  /// How many requests the scheduler has been given.
  RequestId received_ = 0;

  mutable std::mutex mutex_;
  std::condition_variable news_;
  std::vector<Command> commands_;
  RequestId next_id_ = 0;
  std::unordered_set<RequestId> unfinished_;
  Outbox outbox_;
  EngineMetrics metrics_;
  std::optional<std::string> failure_;

  std::once_flag closed_;
  std::thread thread_;
};

EngineLoop::EngineLoop(LoadedModel&& model) : impl_(std::make_unique<Impl>(std::move(model))) {}
EngineLoop::~EngineLoop() { impl_->close(); }

const EngineInfo& EngineLoop::info() const { return impl_->info(); }
EngineMetrics EngineLoop::metrics() const { return impl_->metrics(); }
std::optional<std::string> EngineLoop::failure() const { return impl_->failure(); }
RequestId EngineLoop::add(std::span<const Request> requests) { return impl_->add(requests); }
void EngineLoop::abort(RequestId request) { impl_->abort(request); }
void EngineLoop::allow(RequestId request, std::span<const std::uint32_t> mask) { impl_->allow(request, mask); }
int EngineLoop::descriptor() const { return impl_->descriptor(); }
std::vector<Output> EngineLoop::take() { return impl_->take(); }
void EngineLoop::close() { impl_->close(); }

}  // namespace halfweight
