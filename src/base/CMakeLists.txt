find_package(Threads REQUIRED)
halfweight_layer(base SOURCES control_groups.cpp memory.cpp parallel.cpp thread_pool.cpp PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
