#include "backend/gpu/exec/uploader.h"

#include <algorithm>

#include "backend/gpu/exec/grow.h"
#include "backend/gpu/kernels/experts/routing.h"
#include "backend/gpu/kernels/gemm/partial_sums.h"
#include "base/parallel.h"
#include "format/tile.h"

namespace halfweight::gpu {
namespace {

constexpr int kStagingValues = 1 << 24;
static_assert(kGatedRows == kPitchMultiple);

std::size_t parts_per_expert(const PlannedMatrix& planned) { return planned.parts.size() / planned.experts; }

/// The padded rows of one expert, or of a whole matrix that has none.
int rows_per_expert(const PlannedMatrix& planned) {
  int rows = 0;
  for (std::size_t part = 0; part < parts_per_expert(planned); ++part) rows += pitch_of(planned.parts[part].rows);
  return planned.holds_experts() ? round_up(rows, format::kTileRows) : rows;
}

int place_row(const PlannedMatrix& planned, RowOrder order, std::size_t part, int row) {
  const int first = static_cast<int>(part / parts_per_expert(planned)) * rows_per_expert(planned);
  part %= parts_per_expert(planned);
  if (order == RowOrder::kGated) return first + gate_row(row) + (part == 0 ? 0 : kGatedRows);
  for (std::size_t before = 0; before < part; ++before) row += pitch_of(planned.parts[before].rows);
  return first + row;
}

}  // namespace

int padded_rows(const PlannedMatrix& planned) { return planned.experts * rows_per_expert(planned); }

Uploader::Uploader(const TensorSource& tensors, DType dtype, Stream stream)
    : tensors_(tensors), dtype_(dtype), stream_(stream) {}

// Reading a tensor can throw while a copy from the pinned buffers is still under way.
Uploader::~Uploader() { cudaStreamSynchronize(stream_); }

void Uploader::matrix(const PlannedMatrix& planned, Half* to, int pitch, RowOrder order) {
  const int rows_at_once = round_up(ceil_div(kStagingValues, pitch), kGatedRows);
  const std::size_t columns = planned.columns;
  if (planned.holds_experts() && padded_rows(planned) != planned.rows()) {
    check(cudaMemsetAsync(to, 0, sizeof(Half) * padded_rows(planned) * pitch, stream_), "copying weights");
  }
  int first_row = 0;
  for (std::size_t part = 0; part < planned.parts.size(); first_row += planned.parts[part++].rows) {
    for (int done = 0; done < planned.parts[part].rows; done += rows_at_once) {
      const int rows = std::min(rows_at_once, planned.parts[part].rows - done);
      const std::size_t padded = pitch_of(rows);
      Staging& staging = staging_[turn_++ % staging_.size()];
      check(cudaEventSynchronize(staging.copied.get()), "copying weights");
      grow(staging.values, padded * columns);
      Half* const values = staging.values.data();
      planned.read_rows(tensors_, first_row + done, dtype_, {values, rows * columns});
      std::fill(values + (rows * columns), values + (padded * columns), Half{0});
      // A gated matrix is copied a group of rows at a time, leaving a gap after each for the other part's group.
      const std::size_t group = order == RowOrder::kGated ? kGatedRows : 1;
      const std::size_t width = group * columns * sizeof(Half);
      check(cudaMemcpy2DAsync(row_at(to, place_row(planned, order, part, done), pitch),
                              order == RowOrder::kGated ? 2 * width : pitch * sizeof(Half), values, width, width,
                              padded / group, cudaMemcpyHostToDevice, stream_),
            "copying weights");
      check(cudaEventRecord(staging.copied.get(), stream_), "copying weights");
    }
  }
  synchronize(stream_);
}

const QuantizedRows& Uploader::quantized(const PlannedMatrix& planned, RowOrder order) {
  planned.read_quantized(tensors_, 0, planned.rows(), read_);
  if (order == RowOrder::kStacked && padded_rows(planned) == planned.rows()) return read_;

  constexpr int kPadding = -1;
  std::vector<int> sources(padded_rows(planned), kPadding);
  int source = 0;
  for (std::size_t part = 0; part < planned.parts.size(); ++part) {
    for (int row = 0; row < planned.parts[part].rows; ++row) sources[place_row(planned, order, part, row)] = source++;
  }
  const auto place = [&]<typename T>(const std::vector<T>& from, std::vector<T>& to, T blank) {
    const std::int64_t width = std::ssize(from) / planned.rows();
    to.resize(sources.size() * width);
    parallel_for(std::ssize(sources), [&](std::int64_t row) {
      T* const out = to.data() + (row * width);
      sources[row] == kPadding ? std::fill_n(out, width, blank)
                               : std::copy_n(from.data() + (sources[row] * width), width, out);
    });
  };
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): `read_quantized` has checked it.
  const std::uint8_t zero = default_zero_point(planned.quantization->type);
  place(read_.levels, placed_.levels, zero);
  place(read_.scales, placed_.scales, 0.0F);
  place(read_.zero_points, placed_.zero_points, zero);
  return placed_;
}

PackedMatrix Uploader::packed(const PlannedMatrix& planned, RowOrder order) {
  if (planned.quantization) {
    return pack(*planned.quantization, quantized(planned, order), planned.columns, dtype_, planned.storage.format(),
                stream_);
  }
  grow(unpacked_, static_cast<std::size_t>(padded_rows(planned)) * planned.columns);
  matrix(planned, unpacked_.data(), planned.columns, order);
  // The kernel that routes tokens to experts reads a router's tiles without a decoder.
  const format::CodecChoice choice =
      planned.role == MatrixRole::kRouter ? format::CodecChoice(kRouterCodec) : planned.storage;
  return pack(unpacked_.data(), padded_rows(planned), planned.columns, dtype_, choice, stream_);
}

DeviceBuffer<Half> Uploader::table(const PlannedMatrix& planned) {
  DeviceBuffer<Half> values(static_cast<std::size_t>(padded_rows(planned)) * pitch_of(planned.columns));
  matrix(planned, values.data(), pitch_of(planned.columns));
  return values;
}

DeviceBuffer<float> Uploader::bias(const PlannedMatrix& planned, RowOrder order) const {
  const std::vector<float> values = planned.read_bias(tensors_);
  if (values.empty()) return {};
  std::vector<float> padded(padded_rows(planned));
  auto from = values.begin();
  for (std::size_t part = 0; part < planned.parts.size(); ++part) {
    for (int row = 0; row < planned.parts[part].rows; ++row) padded[place_row(planned, order, part, row)] = *from++;
  }
  return upload(padded, stream_);
}

DeviceBuffer<float> Uploader::vector(const std::string& name) const {
  return vector(name.empty() ? std::vector<float>{} : tensors_.read_vector(name));
}

DeviceBuffer<float> Uploader::vector(std::vector<float> values) const {
  if (values.empty()) return {};
  values.resize(pitch_of(static_cast<int>(values.size())));
  return upload(values, stream_);
}

}  // namespace halfweight::gpu
