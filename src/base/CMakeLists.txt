halfweight_layer(base SOURCES parallel.cpp PRIVATE OpenMP::OpenMP_CXX)
