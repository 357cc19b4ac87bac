#include "backend/gpu/exec/device_model.h"

#include <algorithm>

#include "backend/gpu/exec/lower.h"

namespace halfweight::gpu {

Footprint DeviceModel::footprint() const {
  Footprint footprint{.page_bytes = groups_.layers * cache_layout(plan_).page_bytes()};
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
  const CacheLayout layout = cache_layout(plan_);
  const auto repeat = [&](std::byte* first, std::int64_t page_bytes) {
    for (std::int64_t filled = pages; filled < cache_pages_; filled *= 2) {
      copy(first + (filled * page_bytes), first, std::min(filled, cache_pages_ - filled) * page_bytes, stream);
    }
  };
  const std::int64_t row_bytes = layout.page_bytes() - layout.page_scale_bytes();
  for (int index = 0; index < groups_.layers; ++index) {
    std::byte* const layer = cache_.data() + (layout.page_bytes() * cache_pages_ * index);
    repeat(layer, row_bytes);
    repeat(layer + (row_bytes * cache_pages_), layout.page_scale_bytes());
  }
  synchronize(stream);
}

StepLayout::Layers attention_layers(const Plan& plan, const BackendOptions& options) {
  int widest = 0;
  bool sees_all = false;
  for (const Block& block : plan.blocks) {
    widest = std::max(widest, block.attention.window);
    sees_all = sees_all || block.attention.window == 0;
  }
  return {.heads = head_shape(plan),
          .window = sees_all ? 0 : widest,
          .page_tables = cache_groups(plan, options.frees_windows).count(),
          .cache = cache_layout(plan).type};
}

}  // namespace halfweight::gpu
