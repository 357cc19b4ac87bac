// Runs the encoders of src/format on the GPU. A block summarizes a row or encodes a grouped codec's tile, and a thread
// quantizes a group or encodes a strip of any other codec.
#include "backend/gpu/kernels/gemm/packed_matrix.h"

namespace halfweight::gpu {
namespace {

constexpr int kRowThreads = 128;
constexpr int kStripThreads = 32;

__global__ void summarize_rows(const Half* weights, int columns, format::RowSummary* summaries) {
  __shared__ int histogram[format::kExponents];
  __shared__ int surplus;
  __shared__ int largest;
  if (threadIdx.x == 0) surplus = 0, largest = 0;
  for (unsigned i = threadIdx.x; i < format::kExponents; i += kRowThreads) histogram[i] = 0;
  __syncthreads();
  const Half* row = weights + (std::size_t{blockIdx.x} * columns);
  int own_surplus = 0;
  int own_largest = 0;
#pragma unroll 4
  for (int i = static_cast<int>(threadIdx.x) * format::kGroupSize; i < columns; i += kRowThreads * format::kGroupSize) {
    const format::Group group(row, i, columns);
    own_surplus += group.surplus();
    for (int position = 0; position < format::kGroupSize; ++position) {
      if (group[position] != 0) atomicAdd(&histogram[format::exponent_of(group[position])], 1);
      own_largest = max(own_largest, int{format::magnitude_of(group[position])});
    }
  }
  atomicAdd(&surplus, own_surplus);
  atomicMax(&largest, own_largest);
  __syncthreads();
  if (threadIdx.x == 0) summaries[blockIdx.x] = format::summarize_row(histogram, surplus, static_cast<Half>(largest));
}

__device__ int strip_index() { return static_cast<int>((blockIdx.x * kStripThreads) + threadIdx.x); }

__global__ void count_strips(const format::Source source, format::StripCounts* counts) {
  if (strip_index() < source.strips()) counts[strip_index()] = format::count_strip(source, strip_index());
}

__global__ void encode_strips(const format::Source source, int half, const format::StripCounts* counts,
                              const std::uint32_t* starts, std::uint8_t* tiles) {
  if (strip_index() < source.strips() / 2) format::encode_strip(source, half, strip_index(), counts, starts, tiles);
}

__global__ void quantize_groups(const Half* weights, const format::QuantizedView shape, DType dtype,
                                std::uint8_t* levels, float* scales) {
  const std::size_t index = (std::size_t{blockIdx.x} * kStripThreads) + threadIdx.x;
  const std::size_t row = index / shape.groups();
  if (row >= static_cast<std::size_t>(shape.rows)) return;
  const int column = static_cast<int>(index % shape.groups()) * shape.group_columns;
  const std::size_t first = (row * shape.columns) + column;
  const int count = min(shape.group_columns, shape.columns - column);
  scales[index] = format::quantize_group(shape.type, false, weights + first, count, dtype, levels + first).scale;
}

/// A block takes a row, and marks it if it is not 2:4.
__global__ void find_surplus(const format::QuantizedView matrix, std::uint8_t* marks) {
  for (int i = static_cast<int>(threadIdx.x) * format::kGroupSize; i < matrix.columns;
       i += kRowThreads * format::kGroupSize) {
    if (!matrix.has_surplus(static_cast<int>(blockIdx.x), i)) continue;
    marks[blockIdx.x] = 1;
    return;
  }
}

__global__ void encode_grouped_tiles(const format::GroupedSource source, std::uint8_t* tiles) {
  const auto strip = static_cast<int>((blockIdx.x * format::kStrips) + (threadIdx.x / format::kLanes));
  format::encode_grouped_lane(source, strip, static_cast<int>(threadIdx.x % format::kLanes), tiles);
}

void check_launches() { check(cudaGetLastError(), "packing weights"); }

/// A matrix whose tiles are still to be written.
PackedMatrix allocate(const format::Packing& packing, int rows, int columns, DType dtype, Stream stream) {
  return {.rows = rows,
          .columns = columns,
          .dtype = dtype,
          .codec = packing.codec,
          .group_layout = packing.group_layout,
          .largest_tile = packing.largest_tile,
          .outliers = packing.outliers,
          .tiles = DeviceBuffer<std::uint8_t>(packing.tile_bytes()),
          .starts = upload(packing.starts, stream),
          .scales = upload(packing.scales, stream)};
}

/// The two passes of the codecs whose tiles vary in size: `counter` serves the plan, and `encode` follows it.
class StripEncoder {
 public:
  StripEncoder(const format::Source& source, Stream stream)
      : source_(source), stream_(stream), counts_(source.strips()) {}

  format::StripCounter counter() {
    return [this](format::Codec codec) {
      source_.codec = codec;
      count_strips<<<blocks(), kStripThreads, 0, stream_>>>(source_, counts_.data());
      check_launches();
      return download(counts_.data(), counts_.size(), stream_);
    };
  }

  [[nodiscard]] PackedMatrix encode(const format::Packing& packing, DType dtype) const {
    PackedMatrix matrix = allocate(packing, source_.rows, source_.columns, dtype, stream_);
    for (const int half : {0, 1}) {
      encode_strips<<<ceil_div(blocks(), 2), kStripThreads, 0, stream_>>>(source_, half, counts_.data(),
                                                                          matrix.starts.data(), matrix.tiles.data());
    }
    check_launches();
    synchronize(stream_);
    return matrix;
  }

 private:
  [[nodiscard]] int blocks() const { return ceil_div(source_.strips(), kStripThreads); }

  format::Source source_;
  Stream stream_;
  DeviceBuffer<format::StripCounts> counts_;
};

/// `levels` has its arrays on the GPU.
bool has_two_four_mask(const format::QuantizedView& levels, Stream stream) {
  const DeviceBuffer<std::uint8_t> marks(levels.rows);
  find_surplus<<<levels.rows, kRowThreads, 0, stream>>>(levels, marks.data());
  check_launches();
  return std::ranges::max(download(marks.data(), marks.size(), stream)) == 0;
}

/// Packs a matrix in a grouped codec. `levels` has its arrays on the GPU. `on_host` is the same matrix, of which the
/// plan needs only the scales and zero points.
PackedMatrix pack_groups(format::ValueCode values, format::CodecChoice choice, const format::QuantizedView& levels,
                         const format::QuantizedView& on_host, DType dtype, Stream stream) {
  const format::Codec codec =
      format::choose_grouped_codec(values, choice, [&] { return has_two_four_mask(levels, stream); });
  const format::Packing packing = format::plan_grouped_packing(codec, on_host, dtype);
  PackedMatrix matrix = allocate(packing, levels.rows, levels.columns, dtype, stream);
  const DeviceBuffer<float> references = upload(packing.references, stream);
  const format::GroupedSource source{levels, references.data(), dtype, packing.group_layout};
  const auto tiles = static_cast<unsigned>(packing.starts.size() - 1);
  encode_grouped_tiles<<<tiles, format::kStrips * format::kLanes, 0, stream>>>(source, matrix.tiles.data());
  check_launches();
  synchronize(stream);
  return matrix;
}

PackedMatrix round_and_pack(const Half* weights, int rows, int columns, DType dtype,
                            const format::Quantization& rounding, format::CodecChoice choice, Stream stream) {
  const DeviceBuffer<std::uint8_t> levels(static_cast<std::size_t>(rows) * columns);
  const DeviceBuffer<float> scales(static_cast<std::size_t>(rows) * rounding.groups(columns));
  const format::QuantizedView on_gpu{.type = rounding.type,
                                     .rows = rows,
                                     .columns = columns,
                                     .group_columns = rounding.group_columns(columns),
                                     .levels = levels.data(),
                                     .scales = scales.data()};
  const auto blocks = static_cast<unsigned>(ceil_div<std::size_t>(scales.size(), kStripThreads));
  quantize_groups<<<blocks, kStripThreads, 0, stream>>>(weights, on_gpu, dtype, levels.data(), scales.data());
  check_launches();
  const format::QuantizedRows on_host{.scales = download(scales.data(), scales.size(), stream)};
  return pack_groups(value_code_of(rounding), choice, on_gpu, view_of(rounding, on_host, columns), dtype, stream);
}

}  // namespace

PackedMatrix pack(const Half* weights, int rows, int columns, DType dtype, format::CodecChoice choice, Stream stream) {
  if (const std::optional<format::Quantization> rounding = format::rounding_of_choice(choice, columns)) {
    return round_and_pack(weights, rows, columns, dtype, *rounding, choice, stream);
  }
  const DeviceBuffer<format::RowSummary> device_summaries(rows);
  summarize_rows<<<rows, kRowThreads, 0, stream>>>(weights, columns, device_summaries.data());
  check_launches();
  const std::vector<format::RowSummary> summaries = download(device_summaries.data(), rows, stream);
  StripEncoder encoder(
      {.weights = weights, .summaries = device_summaries.data(), .rows = rows, .columns = columns, .dtype = dtype},
      stream);
  return encoder.encode(format::plan_gpu_packing(choice, summaries, columns, dtype, encoder.counter()), dtype);
}

PackedMatrix pack(const format::Quantization& quantization, const format::QuantizedRows& rows, int columns, DType dtype,
                  Format format, Stream stream) {
  const DeviceBuffer<std::uint8_t> levels = upload(rows.levels, stream);
  const DeviceBuffer<float> scales = upload(rows.scales, stream);
  const DeviceBuffer<std::uint8_t> zero_points = upload(rows.zero_points, stream);
  const format::QuantizedView on_host = view_of(quantization, rows, columns);
  format::QuantizedView on_gpu = on_host;
  on_gpu.levels = levels.data(), on_gpu.scales = scales.data(), on_gpu.zero_points = zero_points.data();

  PackedMatrix matrix;
  if (traits_of(value_code_of(quantization)).is_grouped) {
    matrix = pack_groups(value_code_of(quantization), Storage(format), on_gpu, on_host, dtype, stream);
  } else {
    StripEncoder encoder(format::source_of(on_gpu, {}), stream);
    matrix = encoder.encode(format::plan_int8_packing(on_host, dtype, format, encoder.counter()), dtype);
  }
  matrix.column_order = upload(quantization.column_order, stream);
  return matrix;
}

}  // namespace halfweight::gpu
