#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "base/parallel.h"
#include "base/portable.h"

namespace halfweight::cpu {

/// `parallel_for` without an allocation, and without waking the other threads for a single task.
template <typename Body>
void run_tasks(std::int64_t count, const Body& body) {
  if (count == 1) return body(0);
  parallel_for(count, std::cref(body));
}

/// Calls `body(token)` for each token, in tasks that are long enough to repay their dispatch.
template <typename Body>
void for_each_token(std::int64_t tokens, const Body& body, std::int64_t per_task = 4) {
  run_tasks(ceil_div(tokens, per_task), [&](std::int64_t task) {
    for (std::int64_t t = task * per_task; t < std::min(tokens, (task + 1) * per_task); ++t) body(t);
  });
}

}  // namespace halfweight::cpu
