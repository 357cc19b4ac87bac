#include "backend/gpu/uploader.h"

#include <algorithm>

#include "backend/gpu/linear/product.h"

namespace halfweight::gpu {
namespace {

constexpr int kStagingValues = 1 << 24;

}  // namespace

int padded_rows(const Linear& linear) {
  int rows = 0;
  for (const LinearPart& part : linear.parts) rows += pitch_of(part.rows);
  return rows;
}

Uploader::Uploader(const TensorSource& tensors, DType dtype, cudaStream_t stream)
    : tensors_(tensors), dtype_(dtype), stream_(stream) {}

// A read can throw while a copy is under way.
Uploader::~Uploader() { cudaStreamSynchronize(stream_); }

void Uploader::matrix(const Linear& linear, Half* to, int pitch) {
  const std::size_t columns = linear.columns;
  const int rows_at_once = ceil_div(kStagingValues, linear.columns);
  int first_row = 0;
  for (const LinearPart& part : linear.parts) {
    for (int done = 0; done < part.rows; done += rows_at_once) {
      const std::size_t rows = std::min(rows_at_once, part.rows - done);
      Staging& staging = staging_[turn_++ % staging_.size()];
      check(cudaEventSynchronize(staging.copied.get()), "copying weights");
      if (staging.values.size() < rows * columns) staging.values = PinnedBuffer<Half>(rows * columns);
      linear.read_rows(tensors_, first_row + done, dtype_, {staging.values.data(), rows * columns});
      check(cudaMemcpy2DAsync(to, pitch * sizeof(Half), staging.values.data(), columns * sizeof(Half),
                              columns * sizeof(Half), rows, cudaMemcpyHostToDevice, stream_),
            "copying weights");
      check(cudaEventRecord(staging.copied.get(), stream_), "copying weights");
      to += rows * pitch;
    }
    const auto padding = static_cast<std::size_t>(pitch_of(part.rows) - part.rows) * pitch;
    check(cudaMemsetAsync(to, 0, padding * sizeof(Half), stream_), "copying weights");
    to += padding;
    first_row += part.rows;
  }
  synchronize(stream_);
}

DeviceBuffer<Half> Uploader::table(const Linear& linear) {
  if (linear.parts.empty()) return {};
  DeviceBuffer<Half> values(static_cast<std::size_t>(padded_rows(linear)) * pitch_of(linear.columns));
  matrix(linear, values.data(), pitch_of(linear.columns));
  return values;
}

DeviceBuffer<float> Uploader::bias(const Linear& linear) const {
  const std::vector<float> values = linear.read_bias(tensors_);
  if (values.empty()) return {};
  std::vector<float> padded;
  auto from = values.begin();
  for (const LinearPart& part : linear.parts) {
    padded.insert(padded.end(), from, from + part.rows);
    padded.resize(pitch_of(static_cast<int>(padded.size())));
    from += part.rows;
  }
  return upload(padded, stream_);
}

DeviceBuffer<float> Uploader::vector(const std::string& name) const {
  if (name.empty()) return {};
  std::vector<float> values = tensors_.read_vector(name);
  values.resize(pitch_of(static_cast<int>(values.size())));
  return upload(values, stream_);
}

}  // namespace halfweight::gpu
