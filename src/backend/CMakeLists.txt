add_subdirectory(cpu)
add_subdirectory(gpu)
halfweight_layer(backend SOURCES devices.cpp USES cpu gpu)
