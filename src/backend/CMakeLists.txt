add_subdirectory(cpu)
add_subdirectory(gpu)
halfweight_layer(backend SOURCES devices.cpp gpu_presence.cpp packed_linear.cpp USES cpu gpu)
set_source_files_properties(devices.cpp PROPERTIES
  COMPILE_DEFINITIONS GPU_IN_BUILD=$<OR:$<BOOL:${HALFWEIGHT_HAS_CUDA}>,$<BOOL:${HALFWEIGHT_HIP}>>)
