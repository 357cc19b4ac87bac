if(NOT HALFWEIGHT_HAS_CUDA)
  halfweight_layer(gpu SOURCES absent.cpp USES model)
  return()
endif()

# The flat kernels of each codec and type, as `with_codec` lists them, are a translation unit of their own.
set(flat_kernels "")
foreach(codec Bitmap12 Bitmap16 Dense12 Dense16 ThreeLayer TwoFour Bitmap8 Dense8)
  foreach(dtype BFloat16 Float16)
    if(codec MATCHES 12 AND dtype STREQUAL Float16)
      continue()
    endif()
    set(unit ${CMAKE_CURRENT_BINARY_DIR}/flat_${codec}_${dtype}.cu)
    file(CONFIGURE OUTPUT ${unit} CONTENT [[
#define HALFWEIGHT_CODEC k@codec@
#define HALFWEIGHT_DTYPE k@dtype@
#include "backend/gpu/linear/flat_kernels.cu"
]])
    list(APPEND flat_kernels ${unit})
  endforeach()
endforeach()

halfweight_layer(gpu
  SOURCES
    attention/decode.cu attention/prefill.cu
    linear/cublas.cpp linear/expand.cu linear/flat_gemm.cpp linear/multiplier.cpp linear/packer.cu
    ${flat_kernels}
    layer/capture.cpp layer/layer.cpp layer/scratch_pool.cpp
    ops/elementwise.cu ops/norm.cu
    pruning/algebra.cpp pruning/kernels.cu pruning/workbench.cpp
    runtime/cuda.cpp runtime/device.cpp runtime/graph.cpp runtime/library.cpp runtime/tensor_map.cpp
    sampling/answer.cpp sampling/device_sampler.cu
    timing/attention.cpp timing/attention_rig.cpp timing/bandwidth.cu timing/linear.cpp timing/linear_rig.cpp
    timing/stopwatch.cpp
    tuning/choice.cpp tuning/profile.cpp tuning/table.cpp tuning/tuning.cpp
    backend.cpp executor.cpp step_tables.cpp uploader.cpp weights.cpp
  USES format model sampling
  PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
set_source_files_properties(tuning/table.cpp PROPERTIES COMPILE_DEFINITIONS HALFWEIGHT_VERSION="${PROJECT_VERSION}")
set_source_files_properties(runtime/library.cpp PROPERTIES
  COMPILE_DEFINITIONS HALFWEIGHT_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
