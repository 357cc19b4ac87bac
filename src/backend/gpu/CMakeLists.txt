if(NOT HALFWEIGHT_HAS_CUDA)
  halfweight_layer(gpu SOURCES absent.cpp USES model)
  return()
endif()

halfweight_layer(gpu
  SOURCES
    attention/decode.cu attention/prefill.cu
    layer/capture.cpp layer/layer.cpp layer/scratch_pool.cpp
    linear/cublas.cpp linear/expand.cu linear/flat_gemm.cu linear/multiplier.cpp linear/packer.cu
    ops/elementwise.cu ops/norm.cu
    runtime/cuda.cpp runtime/device.cpp runtime/graph.cpp runtime/tensor_map.cpp
    sampling/answer.cpp sampling/device_sampler.cu
    timing/attention.cpp timing/attention_rig.cpp timing/bandwidth.cu timing/linear.cpp timing/linear_rig.cpp
    timing/stopwatch.cpp
    tuning/choice.cpp tuning/profile.cpp tuning/table.cpp tuning/tuning.cpp
    backend.cpp executor.cpp step_tables.cpp uploader.cpp weights.cpp
  USES format model sampling
  PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
set_source_files_properties(tuning/table.cpp PROPERTIES COMPILE_DEFINITIONS HALFWEIGHT_VERSION="${PROJECT_VERSION}")
set_source_files_properties(linear/cublas.cpp PROPERTIES
  COMPILE_DEFINITIONS HALFWEIGHT_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
