# The GPU's tests use it too.
add_library(halfweight_backend_harness STATIC harness.cpp reference.cpp)
target_include_directories(halfweight_backend_harness PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
target_compile_options(halfweight_backend_harness PRIVATE ${HALFWEIGHT_WARNINGS})
target_link_libraries(halfweight_backend_harness PUBLIC halfweight_backend GTest::gtest)

halfweight_test(backend SOURCES blocks_test.cpp models_test.cpp steps_test.cpp USES backend_harness)
