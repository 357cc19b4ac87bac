#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <system_error>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/outputs.h"
#include "halfweight/error.h"

namespace halfweight {

/// Outputs that wait for their reader, with a descriptor that is readable while there are any. Those of one request are
/// joined, so a reader that falls behind has less to do for each token. The caller provides the lock.
class Outbox {
 public:
  Outbox() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor_ < 0) {
      throw Error("cannot open the engine's event descriptor (" + std::generic_category().message(errno) +
                  "); close some files, or raise ulimit -n");
    }
  }
  Outbox(const Outbox&) = delete;
  Outbox(Outbox&&) = delete;
  Outbox& operator=(const Outbox&) = delete;
  Outbox& operator=(Outbox&&) = delete;
  ~Outbox() { close(descriptor_); }

  [[nodiscard]] int descriptor() const { return descriptor_; }

  void put(Output output) {
    if (outputs_.empty()) eventfd_write(descriptor_, 1);
    const auto [place, is_new] = places_.try_emplace(output.request, outputs_.size());
    if (is_new) {
      outputs_.push_back(std::move(output));
    } else {
      extend(outputs_[place->second], std::move(output));
    }
  }

  std::vector<Output> take() {
    eventfd_t count = 0;
    eventfd_read(descriptor_, &count);
    places_.clear();
    return std::exchange(outputs_, {});
  }

 private:
  int descriptor_;
  std::vector<Output> outputs_;
  std::unordered_map<RequestId, std::size_t> places_;
};

}  // namespace halfweight
