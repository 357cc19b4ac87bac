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
    halfweight_instance(${kind} linear/flat_kernels.cu "CODEC \"${codec}\"")
  endforeach()
  set(kernels ${kernels} PARENT_SCOPE)
endfunction()

# Every set of kernels needs these.
set(kernels "")
halfweight_kernels(portable linear/packer.cu pruning/kernels.cu sampling/history.cu timing/bandwidth.cu)
halfweight_instance(portable sampling/kernel.cu)
halfweight_kernels(all linear/expand.cu ops/elementwise.cu portable/norm.cu)

# See HALFWEIGHT_BUILT_TARGETS in runtime/target.h.
set(built_targets 0)
if(portable IN_LIST HALFWEIGHT_KERNEL_SETS)
  string(APPEND built_targets +4)
  halfweight_kernels(portable portable/attention.cu portable/flat_gemm.cu)
endif()
if(ampere IN_LIST HALFWEIGHT_KERNEL_SETS)
  string(APPEND built_targets +2)
  halfweight_instance(ampere attention/decode.cu)
  halfweight_instance(ampere attention/prefill.cu)
  halfweight_flat_kernels(ampere ${codecs})
endif()
if(hopper IN_LIST HALFWEIGHT_KERNEL_SETS)
  string(APPEND built_targets +1)
  halfweight_kernels(hopper attention/decode.cu attention/prefill.cu ops/norm.cu sampling/kernel.cu)
  halfweight_instance(hopper chain/kernel.cu "DTYPE kBFloat16")
  halfweight_instance(hopper chain/kernel.cu "DTYPE kFloat16")
  halfweight_flat_kernels(hopper ${codecs})
endif()
math(EXPR built_targets ${built_targets})

if(HALFWEIGHT_HIP)
  halfweight_hip_kernels(halfweight_amd_kernels ${kernels})
  set(vendor_sources amd/algebra.cpp amd/blas.cpp amd/memory.cpp amd/rocblas.cpp)
  set(vendor_libraries halfweight_amd_kernels halfweight_hip)
  cmake_path(GET HALFWEIGHT_HIP_LIBRARY PARENT_PATH vendor_folder)
else()
  set(vendor_sources ${kernels} nvidia/algebra.cpp nvidia/blas.cpp nvidia/driver.cpp nvidia/memory.cpp
                     runtime/tensor_map.cpp)
  set(vendor_libraries CUDA::cudart_static)
  set(vendor_folder ${CUDAToolkit_LIBRARY_DIR})
endif()

halfweight_layer(gpu
  SOURCES
    ${vendor_sources}
    chain/sequencer.cpp
    layer/capture.cpp layer/layer.cpp layer/scratch_pool.cpp
    linear/flat_gemm.cpp linear/multiplier.cpp
    pruning/solvers.cpp pruning/workbench.cpp
    runtime/cuda.cpp runtime/device.cpp runtime/graph.cpp runtime/kernel.cpp runtime/library.cpp
    runtime/unpooled_memory.cpp
    sampling/device_sampler.cpp
    timing/attention.cpp timing/attention_rig.cpp timing/linear.cpp timing/linear_rig.cpp timing/stopwatch.cpp
    tuning/choice.cpp tuning/profile.cpp tuning/table.cpp tuning/tuning.cpp
    backend.cpp calibration.cpp executor.cpp kernels.cpp step_tables.cpp uploader.cpp weights.cpp
  USES format model sampling
  PRIVATE ${vendor_libraries} ${CMAKE_DL_LIBS})
target_compile_definitions(halfweight_gpu PRIVATE $<$<COMPILE_LANGUAGE:CXX>:HALFWEIGHT_BUILT_TARGETS=${built_targets}>)
set_source_files_properties(tuning/table.cpp PROPERTIES COMPILE_DEFINITIONS HALFWEIGHT_VERSION="${PROJECT_VERSION}")
set_source_files_properties(runtime/library.cpp PROPERTIES
  COMPILE_DEFINITIONS HALFWEIGHT_GPU_LIBRARY_DIR="${vendor_folder}")
