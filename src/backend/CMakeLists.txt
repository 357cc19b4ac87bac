add_subdirectory(cpu)
add_subdirectory(gpu)
halfweight_layer(backend SOURCES devices.cpp packed_linear.cpp USES cpu gpu)
