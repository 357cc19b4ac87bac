if(HALFWEIGHT_HAS_CUDA OR HALFWEIGHT_HIP)
  halfweight_test(gpu SOURCES experts_test.cpp
                              attention_test.cpp gemm_test.cpp lowering_test.cpp persistent_test.cpp sampler_test.cpp
                              library_gemm_test.cpp soak_test.cpp step_graphs_test.cpp step_layout_test.cpp tuning_test.cpp
                  USES backend_harness bench PRIVATE $<IF:$<BOOL:${HALFWEIGHT_HIP}>,halfweight_hip,CUDA::cudart_static>)
  set_target_properties(gpu_test PROPERTIES UNITY_BUILD OFF) # Its sources share file-local names.
endif()

if(HALFWEIGHT_HAS_CUDA AND NOT HALFWEIGHT_HIP)
  target_sources(gpu_test PRIVATE nvidia_test.cpp)
endif()

if(HALFWEIGHT_HAS_CUDA AND hopper IN_LIST HALFWEIGHT_KERNEL_SETS)
  target_sources(gpu_test PRIVATE fp8_gemm_test.cpp)

  # Copies of the kernels that the soak tests use, with injected delays and a short deadline (kernels/sync/delay.cuh). Each
  # defines all that one object of the GPU layer's archive does, so the linker leaves that object out.
  set(for_hopper -gencode=arch=compute_90a,code=sm_90a)
  set(kernels "")
  halfweight_instance(hopper kernels/persistent/kernel.cu "DTYPE kBFloat16")
  halfweight_instance(hopper kernels/attention/decode.cu)
  halfweight_flat_kernels(hopper bitmap12 dense12)
  halfweight_grouped_kernels(hopper bitmap12)
  halfweight_instance(hopper kernels/experts/norm_and_choose.cu)
  halfweight_instance(hopper kernels/experts/fused_experts.cu)
  halfweight_kernels(hopper stuck_kernels.cu)
  add_library(halfweight_delayed_kernels OBJECT ${kernels})
  target_compile_definitions(halfweight_delayed_kernels PUBLIC HALFWEIGHT_INJECT_DELAYS)
  target_include_directories(halfweight_delayed_kernels PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests/cpp)

  halfweight_test(gpu_delay SOURCES deadline_test.cpp soak_test.cpp PREFIX Delayed
                  USES backend_harness bench PRIVATE halfweight_delayed_kernels CUDA::cudart_static)
endif()
