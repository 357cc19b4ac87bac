#include "backend/unimplemented.h"

#include <algorithm>

#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

bool any_block(const Plan& plan, auto has) { return std::ranges::any_of(plan.blocks, has); }

std::string_view unimplemented_on_cpu(const Plan& /*plan*/) { return {}; }

std::string_view unimplemented_on_gpu([[maybe_unused]] const Plan& plan) { return {}; }

}  // namespace

std::string_view unimplemented(Device device, const Plan& plan) {
  return device == Device::kCuda ? unimplemented_on_gpu(plan) : unimplemented_on_cpu(plan);
}

void refuse_unimplemented(Device device, const Plan& plan) {
  const std::string_view missing = unimplemented(device, plan);
  if (missing.empty()) return;
  const bool on_gpu = device == Device::kCuda;
  const bool cpu_can = on_gpu && unimplemented_on_cpu(plan).empty();
  throw InvalidArgument(text("halfweight does not implement ", missing, on_gpu ? " on the GPU" : " on the CPU",
                             cpu_can ? "; use --device cpu" : ""));
}

}  // namespace halfweight
