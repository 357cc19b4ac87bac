#include "backend/gpu/measure/linear_rig.h"

#include <algorithm>
#include <array>
#include <limits>

#include "backend/gpu/kernels/elementwise/elementwise.h"
#include "backend/gpu/measure/workload.h"

namespace halfweight::gpu {
namespace {

template <typename T>
DeviceBuffer<T> clone(const DeviceBuffer<T>& original, Stream stream) {
  DeviceBuffer<T> buffer(original.size());
  copy(buffer.data(), original.data(), original.size(), stream);
  return buffer;
}

PackedMatrix clone(const PackedMatrix& original, Stream stream) {
  const auto& [rows, columns, dtype, codec, layout, largest_tile, outliers, tiles, starts, scales, order] = original;
  return {rows,
          columns,
          dtype,
          codec,
          layout,
          largest_tile,
          outliers,
          clone(tiles, stream),
          clone(starts, stream),
          clone(scales, stream),
          clone(order, stream)};
}

}  // namespace

Tuning only(Path path, const MatrixShape& matrix) {
  const Crossovers crossovers{.gemv_tokens = path == Path::kGemv ? kMaxGemvTokens : 0,
                              .flat_tokens = path == Path::kExpand ? 0 : std::numeric_limits<int>::max()};
  return {.matrices = {{matrix, crossovers}}};
}

int timed_calls(int copies, int tokens) {
  constexpr int kMinCalls = 20;
  // From here on arithmetic bounds a GEMM, and a small matrix's hundreds of copies would only take time.
  constexpr int kManyTokens = 512;
  constexpr int kMaxLongCalls = 32;
  return tokens < kManyTokens ? round_up(kMinCalls, copies) : std::min(copies, kMaxLongCalls);
}

LinearRig::LinearRig(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype, int max_tokens,
                     bool has_epilogue, Stream stream)
    : has_epilogue_(has_epilogue),
      may_round_sums_(planned.role != MatrixRole::kHead),
      stream_(stream),
      x_(static_cast<std::size_t>(max_tokens) * pitch_of(planned.columns)),
      out_(static_cast<std::size_t>(max_tokens) * padded_rows(planned)) {
  copies_.push_back(Uploader(tensors, dtype, stream).packed(planned));
  while (std::ssize(copies_) < copies_of(matrix().bytes())) copies_.push_back(clone(matrix(), stream));
  fill_randomly(x_, dtype, stream);
}

GemmRunner LinearRig::runner(const Tuning& tuning, int max_tokens) const {
  const GemmUse use{shape(), max_tokens, has_epilogue_, matrix().column_order.size() > 0, may_round_sums_};
  return {*stream_.context, std::array{use}, tuning};
}

double LinearRig::time(const GemmRunner& runner, int tokens) const {
  const auto copies = static_cast<int>(copies_.size());
  return time_calls(timed_calls(copies, tokens), stream_, [&](int i) {
    const PackedMatrix& copy = copies_[i % copies];
    const PartialSums sums = runner.multiply(copy, x(), tokens, {.out = has_epilogue_ ? out() : nullptr}, stream_);
    if (!has_epilogue_) launch_activation(sums, Activation::kNone, tokens, copy.dtype, out(), stream_);
  });
}

}  // namespace halfweight::gpu
