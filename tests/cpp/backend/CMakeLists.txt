# The GPU's tests use it too.
add_library(halfweight_backend_harness STATIC harness.cpp near_ties.cpp reference.cpp)
halfweight_test_code(halfweight_backend_harness backend)
target_link_libraries(halfweight_backend_harness PUBLIC GTest::gtest)

halfweight_test(backend SOURCES blocks_test.cpp families_test.cpp models_test.cpp steps_test.cpp USES backend_harness)
