# With HALFWEIGHT_HIP, defines halfweight_hip, HIP's runtime for host code, and halfweight_hip_kernels().
#
# It calls hipcc, which knows the layout of its own ROCm. CMake's HIP language would have to be told Debian's.
if(NOT HALFWEIGHT_HIP)
  return()
endif()
if(HALFWEIGHT_CUDA AND NOT HALFWEIGHT_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "HALFWEIGHT_CUDA and HALFWEIGHT_HIP are both on, but a build has one GPU back end: drop one")
endif()
if(NOT HALFWEIGHT_HIP_ARCHITECTURES)
  message(FATAL_ERROR "HALFWEIGHT_HIP_ARCHITECTURES is empty: name the GPU as rocminfo does, such as gfx90a")
endif()
set(HALFWEIGHT_CUDA OFF)

find_program(HALFWEIGHT_HIPCC hipcc HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES bin)
if(HALFWEIGHT_HIPCC)
  file(REAL_PATH ${HALFWEIGHT_HIPCC} hipcc)
  cmake_path(SET rocm NORMALIZE ${hipcc}/../..)
  find_path(HALFWEIGHT_HIP_INCLUDE_DIR hip/hip_runtime.h HINTS ${rocm}/include)
  find_library(HALFWEIGHT_HIP_LIBRARY amdhip64 HINTS ${rocm}/lib)
endif()
if(NOT HALFWEIGHT_HIP_INCLUDE_DIR OR NOT HALFWEIGHT_HIP_LIBRARY)
  message(FATAL_ERROR "HALFWEIGHT_HIP needs hipcc and libamdhip64: install ROCm (Debian: hipcc), or set ROCM_PATH")
endif()

list(JOIN HALFWEIGHT_HIP_ARCHITECTURES "\",\"" architectures)
add_library(halfweight_hip INTERFACE IMPORTED)
target_include_directories(halfweight_hip INTERFACE ${HALFWEIGHT_HIP_INCLUDE_DIR})
target_compile_definitions(halfweight_hip INTERFACE HALFWEIGHT_HIP __HIP_PLATFORM_AMD__
                                                    HALFWEIGHT_HIP_ARCHITECTURES="${architectures}")
# HIP marks every status [[nodiscard]], also those that a destructor can only drop.
target_compile_options(halfweight_hip INTERFACE -Wno-unused-result -Wno-unused-value)
target_link_libraries(halfweight_hip INTERFACE ${HALFWEIGHT_HIP_LIBRARY})

# halfweight_hip_kernels(TARGET SOURCES...) defines a target that adds the sources' objects to whatever links to it.
function(halfweight_hip_kernels target)
  list(TRANSFORM HALFWEIGHT_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE flags)
  list(APPEND flags -std=c++20 -O3 -fPIC -DHALFWEIGHT_HIP -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
       -Wno-unused-result -Wno-unused-value
       # The sampler rounds as the CPU does (sampling/exact_math.h), and 8-bit levels are widened from subnormals.
       -ffp-contract=off -fhip-fp32-correctly-rounded-divide-sqrt -fno-gpu-flush-denormals-to-zero
       # Shared memory is read in other widths than it was written in.
       -fno-strict-aliasing
       # Pairing FMAs makes the flat kernel spill more registers.
       -fno-slp-vectorize)
  set(objects "")
  foreach(source ${ARGN})
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source FILENAME name)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd
              ${HALFWEIGHT_HIPCC} ${flags} -MD -MF ${object}.d -x hip -c ${source} -o ${object}
      DEPENDS ${source}
      DEPFILE ${object}.d
      COMMENT "Building HIP object ${name}.o"
      VERBATIM)
    list(APPEND objects ${object})
  endforeach()
  add_custom_target(${target}_objects DEPENDS ${objects})
  add_library(${target} INTERFACE)
  target_sources(${target} INTERFACE ${objects})
  add_dependencies(${target} ${target}_objects)
endfunction()
