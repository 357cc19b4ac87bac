if(HALFWEIGHT_HAS_CUDA OR HALFWEIGHT_HIP)
  halfweight_test(gpu SOURCES attention_test.cpp chain_test.cpp linear_test.cpp sampler_test.cpp tuning_test.cpp
                  USES backend_harness PRIVATE $<IF:$<BOOL:${HALFWEIGHT_HIP}>,halfweight_hip,CUDA::cudart_static>)
endif()
