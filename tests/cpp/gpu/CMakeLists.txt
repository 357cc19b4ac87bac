if(HALFWEIGHT_HAS_CUDA OR HALFWEIGHT_HIP)
  halfweight_test(gpu SOURCES attention_test.cpp chain_test.cpp linear_test.cpp sampler_test.cpp step_tables_test.cpp
                          tuning_test.cpp
                  USES backend_harness PRIVATE $<IF:$<BOOL:${HALFWEIGHT_HIP}>,halfweight_hip,CUDA::cudart_static>)
  set_target_properties(gpu_test PROPERTIES UNITY_BUILD OFF) # Its sources share file-local names.
endif()
