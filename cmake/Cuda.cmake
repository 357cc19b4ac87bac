# Sets HALFWEIGHT_HAS_CUDA, and enables the language if so.
set(HALFWEIGHT_HAS_CUDA ${HALFWEIGHT_CUDA})
if(HALFWEIGHT_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 12.8 QUIET)
  set(HALFWEIGHT_HAS_CUDA ${CUDAToolkit_FOUND})
endif()

if(HALFWEIGHT_HAS_CUDA)
  find_package(CUDAToolkit 12.8 REQUIRED)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  # wgmma needs sm_90a, which CMAKE_CUDA_ARCHITECTURES cannot name in every CMake that we support.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  string(APPEND CMAKE_CUDA_FLAGS " -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr")
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
endif()
message(STATUS "halfweight CUDA back end: ${HALFWEIGHT_HAS_CUDA}")
