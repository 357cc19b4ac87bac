// Takes the place of OpenMP under ThreadSanitizer.
#include "base/parallel.h"

namespace halfweight {

void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& body) {
  for (std::int64_t i = 0; i < count; ++i) body(i);
}

}  // namespace halfweight
