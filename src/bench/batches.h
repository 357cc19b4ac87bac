#pragma once

#include <span>

#include "engine/validation.h"

namespace halfweight {

inline void check_batches(std::span<const int> batches, int largest) {
  if (batches.empty()) throw InvalidArgument("no batch size is given; give at least one");
  for (const int batch : batches) require(batch >= 1 && batch <= largest, "a batch size", batch, "from 1 to ", largest);
}

}  // namespace halfweight
