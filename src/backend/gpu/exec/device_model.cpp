#include "backend/gpu/exec/device_model.h"

#include <algorithm>

#include "backend/gpu/exec/lower.h"

namespace halfweight::gpu {

Footprint DeviceModel::footprint() const {
  Footprint footprint{.page_bytes = groups_.layers * layer_page_bytes(plan_)};
  for (const LoadedNorm& norm : weights_.norms) footprint.weight_bytes += norm.weight.bytes() + norm.bias.bytes();
  footprint.step_weight_bytes = footprint.weight_bytes;
  for (const LoadedMatrix& matrix : weights_.matrices) {
    footprint.weight_bytes += matrix.bytes();
    footprint.step_weight_bytes += footprint.matrix_bytes.emplace_back(matrix.table.size() == 0 ? matrix.bytes() : 0);
  }
  return footprint;
}

void DeviceModel::allocate_cache(int pages) {
  cache_ = DeviceBuffer<std::byte>(footprint().page_bytes * pages);
  cache_pages_ = pages;
}

void DeviceModel::repeat_pages(int pages, Stream stream) {
  const std::int64_t page_bytes = layer_page_bytes(plan_);
  for (int index = 0; index < groups_.layers; ++index) {
    std::byte* const layer = cache_.data() + (page_bytes * cache_pages_ * index);
    for (std::int64_t filled = pages; filled < cache_pages_; filled *= 2) {
      copy(layer + (filled * page_bytes), layer, std::min(filled, cache_pages_ - filled) * page_bytes, stream);
    }
  }
  synchronize(stream);
}

int widest_window(const Plan& plan) {
  int widest = 0;
  for (const Block& block : plan.blocks) {
    if (block.attention.window == 0) return 0;
    widest = std::max(widest, block.attention.window);
  }
  return widest;
}

}  // namespace halfweight::gpu
