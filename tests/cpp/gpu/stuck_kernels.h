// Kernels that wait for what never comes.
#pragma once

#include "backend/gpu/runtime/context.h"

namespace halfweight::test {

void launch_stuck_on_mailbox(float* empty_box, gpu::Stream stream);
void launch_stuck_on_barrier(gpu::Stream stream);

}  // namespace halfweight::test
