// Runs the shared encoder (format/encoder.h) on the GPU: a block for each row's summary, a thread for each strip.
#include "backend/gpu/kernels/gemm/packed_matrix.h"
#include "format/packing.h"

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

}  // namespace

PackedMatrix pack(const Half* weights, int rows, int columns, DType dtype, format::CodecChoice choice, Stream stream) {
  const DeviceBuffer<format::RowSummary> device_summaries(rows);
  summarize_rows<<<rows, kRowThreads, 0, stream>>>(weights, columns, device_summaries.data());
  check(cudaGetLastError(), "packing weights");
  const std::vector<format::RowSummary> summaries = download(device_summaries.data(), rows, stream);

  format::Source source{
      .weights = weights, .summaries = device_summaries.data(), .rows = rows, .columns = columns, .dtype = dtype};
  const int blocks = ceil_div(source.strips(), kStripThreads);
  const DeviceBuffer<format::StripCounts> counts(source.strips());
  const format::Packing packing = format::plan_gpu_packing(choice, summaries, columns, dtype, [&](format::Codec codec) {
    source.codec = codec;
    count_strips<<<blocks, kStripThreads, 0, stream>>>(source, counts.data());
    check(cudaGetLastError(), "packing weights");
    return download(counts.data(), counts.size(), stream);
  });

  PackedMatrix matrix{.rows = rows,
                      .columns = columns,
                      .dtype = dtype,
                      .codec = packing.codec,
                      .largest_tile = packing.largest_tile,
                      .outliers = packing.residuals,
                      .tiles = DeviceBuffer<std::uint8_t>(packing.tile_bytes()),
                      .starts = upload(packing.starts, stream),
                      .scales = upload(packing.scales, stream)};
  for (const int half : {0, 1}) {
    encode_strips<<<ceil_div(blocks, 2), kStripThreads, 0, stream>>>(source, half, counts.data(), matrix.starts.data(),
                                                                     matrix.tiles.data());
  }
  check(cudaGetLastError(), "packing weights");
  synchronize(stream);
  return matrix;
}

}  // namespace halfweight::gpu
