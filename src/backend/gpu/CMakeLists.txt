if(NOT HALFWEIGHT_HAS_CUDA AND NOT HALFWEIGHT_HIP)
  halfweight_layer(gpu SOURCES absent.cpp USES model)
  return()
endif()

# What each kind of source is compiled for. Hopper runs the other two from the very PTX that Ampere gets.
set(for_hopper -gencode=arch=compute_90a,code=sm_90a)
set(ampere_and_later -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80)
set(for_ampere ${ampere_and_later} -gencode=arch=compute_80,code=sm_90)
set(for_portable ${for_ampere})
# The portable kernels that Hopper's steps use too, and that so take part in dependent launch.
set(for_all ${ampere_and_later} -gencode=arch=compute_90,code=sm_90)
if(HALFWEIGHT_KERNEL_SETS STREQUAL "hopper")
  set(for_portable -gencode=arch=compute_80,code=sm_90)
  set(for_all -gencode=arch=compute_90,code=sm_90)
elseif(NOT hopper IN_LIST HALFWEIGHT_KERNEL_SETS)
  foreach(kind ampere portable all)
    set(for_${kind} ${ampere_and_later})
  endforeach()
endif()

# The names in the table of codecs.
set(codec_table ${PROJECT_SOURCE_DIR}/src/format/codec.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${codec_table})
file(STRINGS ${codec_table} codecs REGEX "^ *{\"")
list(TRANSFORM codecs REPLACE "^ *{\"([^\"]+)\".*" "\\1")

# halfweight_kernels(KIND SOURCES...) adds sources to `kernels`.
function(halfweight_kernels kind)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${for_${kind}}")
  set(kernels ${kernels} ${ARGN} PARENT_SCOPE)
endfunction()

# halfweight_instance(KIND SOURCE MACROS...) adds a file that defines macros and includes the source.
function(halfweight_instance kind source)
  string(TOUPPER ${kind} target)
  set(macros ${target} ${ARGN})
  list(JOIN macros "\n#define HALFWEIGHT_" macros)
  string(REGEX REPLACE "[^A-Za-z0-9]+" _ name "${kind} ${source} ${ARGN}")
  set(unit ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
  file(CONFIGURE OUTPUT ${unit} CONTENT "#define HALFWEIGHT_${macros}\n#include \"backend/gpu/${source}\"\n")
  halfweight_kernels(${kind} ${unit})
  set(kernels ${kernels} PARENT_SCOPE)
endfunction()

# halfweight_flat_kernels(KIND CODECS...) adds the flat kernels of the named codecs.
function(halfweight_flat_kernels kind)
  foreach(codec ${ARGN})
    halfweight_instance(${kind} kernels/gemm/flat_gemm.cu "CODEC \"${codec}\"")
  endforeach()
  set(kernels ${kernels} PARENT_SCOPE)
endfunction()

# The same for the grouped kernels of a mixture of experts.
function(halfweight_grouped_kernels kind)
  foreach(codec ${ARGN})
    halfweight_instance(${kind} kernels/experts/grouped_gemm.cu "CODEC \"${codec}\"")
  endforeach()
  set(kernels ${kernels} PARENT_SCOPE)
endfunction()

# Every set of kernels needs these.
set(kernels "")
halfweight_kernels(portable kernels/gemm/packer.cu pruning/kernels.cu kernels/sampling/history.cu measure/bandwidth.cu)
halfweight_instance(portable kernels/sampling/kernel.cu)
halfweight_kernels(all kernels/attention/build_heads.cu)
halfweight_kernels(all kernels/gemm/expand.cu kernels/elementwise/elementwise.cu kernels/norm/block_norm.cu)
halfweight_kernels(all kernels/experts/routing.cu)

# See HALFWEIGHT_BUILT_KERNEL_SETS in runtime/device_info.h.
set(built_sets 0)
if(portable IN_LIST HALFWEIGHT_KERNEL_SETS)
  string(APPEND built_sets +4)
  halfweight_kernels(portable kernels/attention/portable_attention.cu kernels/gemm/portable_gemm.cu)
  halfweight_kernels(portable kernels/experts/portable_grouped_gemm.cu)
endif()
if(ampere IN_LIST HALFWEIGHT_KERNEL_SETS)
  string(APPEND built_sets +2)
  halfweight_instance(ampere kernels/attention/decode.cu)
  halfweight_instance(ampere kernels/attention/prefill.cu)
  halfweight_flat_kernels(ampere ${codecs})
  halfweight_grouped_kernels(ampere ${codecs})
endif()
if(hopper IN_LIST HALFWEIGHT_KERNEL_SETS)
  string(APPEND built_sets +1)
  halfweight_kernels(hopper kernels/attention/decode.cu kernels/attention/prefill.cu kernels/norm/cluster_norm.cu 
                            kernels/sampling/kernel.cu)
  halfweight_instance(hopper kernels/persistent/kernel.cu "DTYPE kBFloat16")
  halfweight_instance(hopper kernels/persistent/kernel.cu "DTYPE kFloat16")
  halfweight_kernels(hopper kernels/gemm/wide_gemm.cu)
  halfweight_flat_kernels(hopper ${codecs})
  halfweight_kernels(hopper kernels/fp8_gemm/gemm.cu kernels/fp8_gemm/quantize.cu kernels/elementwise/rms_norm.cu)
  halfweight_grouped_kernels(hopper ${codecs})
  halfweight_kernels(hopper kernels/experts/norm_and_choose.cu kernels/experts/fused_experts.cu)
endif()
math(EXPR built_sets ${built_sets})

if(HALFWEIGHT_HIP)
  halfweight_hip_kernels(halfweight_amd_kernels ${kernels})
  set(vendor_sources pruning/algebra_amd.cpp runtime/amd/blas.cpp  runtime/amd/rocblas.cpp)
  set(vendor_libraries halfweight_amd_kernels halfweight_hip)
  cmake_path(GET HALFWEIGHT_HIP_LIBRARY PARENT_PATH vendor_folder)
else()
  set(vendor_sources ${kernels} pruning/algebra_nvidia.cpp runtime/nvidia/blas.cpp runtime/nvidia/driver.cpp 
                     runtime/nvidia/driver_api.cpp runtime/nvidia/pool_allocator.cpp runtime/tensor_map.cpp)
  set(vendor_libraries CUDA::cudart_static)
  set(vendor_folder ${CUDAToolkit_LIBRARY_DIR})
endif()

halfweight_layer(gpu
  SOURCES
    ${vendor_sources}
    runtime/allocator.cpp runtime/context.cpp runtime/cuda.cpp runtime/graph.cpp runtime/kernel.cpp runtime/library.cpp
    kernels/attention/prefill_list.cpp
    kernels/dispatch.cpp kernels/gemm/flat_schedule.cpp kernels/gemm/wide_schedule.cpp kernels/persistent/model_kernel.cpp
    kernels/sampling/device_sampler.cpp tuning/table.cpp tuning/tuning.cpp
    exec/backend.cpp exec/calibration.cpp exec/executor.cpp exec/fuse.cpp exec/gemm_runner.cpp exec/lower.cpp
    exec/device_model.cpp exec/step_graphs.cpp
    exec/step_layout.cpp exec/uploader.cpp exec/weights.cpp
    exec/expander.cpp exec/fp8_runner.cpp kernels/fp8_gemm/schedule.cpp
    exec/experts.cpp kernels/experts/fused_schedule.cpp kernels/experts/grouped_schedule.cpp
    layer/layer.cpp layer/scratch_pool.cpp pruning/solvers.cpp pruning/workbench.cpp
    measure/attention.cpp measure/attention_rig.cpp measure/choice.cpp measure/linear.cpp measure/linear_rig.cpp
    measure/tuner.cpp measure/workload.cpp
  USES format model sampling
  PRIVATE ${vendor_libraries} ${CMAKE_DL_LIBS})
target_compile_definitions(halfweight_gpu PRIVATE $<$<COMPILE_LANGUAGE:CXX>:HALFWEIGHT_BUILT_KERNEL_SETS=${built_sets}>)
set_source_files_properties(tuning/table.cpp PROPERTIES COMPILE_DEFINITIONS HALFWEIGHT_VERSION="${PROJECT_VERSION}")
set_source_files_properties(runtime/library.cpp PROPERTIES
  COMPILE_DEFINITIONS HALFWEIGHT_GPU_LIBRARY_DIR="${vendor_folder}")
