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
  # The GPU layer names architectures file by file.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  string(APPEND CMAKE_CUDA_FLAGS " --expt-relaxed-constexpr")
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
endif()
message(STATUS "halfweight CUDA back end: ${HALFWEIGHT_HAS_CUDA}")
