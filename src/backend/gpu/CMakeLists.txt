if(NOT HALFWEIGHT_HAS_CUDA)
  halfweight_layer(gpu SOURCES absent.cpp USES model)
  return()
endif()

# Compiles `source` once more, with these macros, so that its kernels build side by side.
function(halfweight_instance source)
  list(JOIN ARGN "\n#define HALFWEIGHT_" macros)
  string(MAKE_C_IDENTIFIER "${source} ${ARGN}" name)
  set(unit ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
  file(CONFIGURE OUTPUT ${unit} CONTENT "#define HALFWEIGHT_${macros}\n#include \"backend/gpu/${source}\"\n")
  set(instances ${instances} ${unit} PARENT_SCOPE)
endfunction()

set(instances "")
foreach(dtype BFloat16 Float16)
  foreach(size 64 128)
    halfweight_instance(chain/kernel.cu "DTYPE k${dtype}" "HEAD_SIZE ${size}")
  endforeach()
  # As `with_codec` lists them.
  foreach(codec Bitmap12 Bitmap16 Bitmap8 Dense12 Dense16 Dense8 ThreeLayer TwoFour)
    if(dtype STREQUAL BFloat16 OR NOT codec MATCHES 12)
      halfweight_instance(linear/flat_kernels.cu "CODEC k${codec}" "DTYPE k${dtype}")
    endif()
  endforeach()
endforeach()

halfweight_layer(gpu
  SOURCES
    attention/decode.cu attention/prefill.cu
    linear/cublas.cpp linear/expand.cu linear/flat_gemm.cpp linear/multiplier.cpp linear/packer.cu
    ${instances} chain/sequencer.cpp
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
