#include "backend/gpu/runtime/tensor_map.h"

#include "backend/gpu/runtime/nvidia/driver_api.h"

namespace halfweight::gpu {

CUtensorMap map_boxes(const Half* values, const Extent& extent, int pitch, int box_rows, int box_columns) {
  static const auto encode = HALFWEIGHT_DRIVER(cuTensorMapEncodeTiled);
  const cuuint64_t size[] = {static_cast<cuuint64_t>(extent.columns), static_cast<cuuint64_t>(extent.rows),
                             static_cast<cuuint64_t>(extent.planes)};
  const cuuint64_t strides[] = {pitch * sizeof(Half), pitch * sizeof(Half) * extent.rows};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_columns), static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const auto swizzle = box_columns == kBoxColumns ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<Half*>(values), size, strides, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(static_cast<cudaError_t>(status), "describing a tensor");
  return map;
}

}  // namespace halfweight::gpu
