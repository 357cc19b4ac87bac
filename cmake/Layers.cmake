# Each folder of src/ is a static library that links only to the layers below it.

set(HALFWEIGHT_WARNINGS $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>)

# halfweight_layer(NAME SOURCES ... [USES ...] [PRIVATE ...]) defines halfweight_NAME.
function(halfweight_layer name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;PRIVATE" ${ARGN})
  set(target halfweight_${name})
  add_library(${target} STATIC ${ARG_SOURCES})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
  target_compile_options(${target} PRIVATE ${HALFWEIGHT_WARNINGS})
  list(TRANSFORM ARG_USES PREPEND halfweight_)
  target_link_libraries(${target} PUBLIC ${ARG_USES} PRIVATE ${ARG_PRIVATE})
  set_property(GLOBAL APPEND PROPERTY HALFWEIGHT_LAYERS ${target})
endfunction()

# halfweight_test(NAME SOURCES ... USES ... [PRIVATE ...]) defines the GoogleTest program NAME_test.
function(halfweight_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;PRIVATE" ${ARGN})
  set(target ${name}_test)
  add_executable(${target} ${ARG_SOURCES} ${PROJECT_SOURCE_DIR}/tests/cpp/support/private_cache.cpp)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  # Optimizing GoogleTest's macros takes longer than the tests run.
  target_compile_options(${target} PRIVATE ${HALFWEIGHT_WARNINGS} $<$<CONFIG:Release>:-Og>)
  list(TRANSFORM ARG_USES PREPEND halfweight_)
  target_link_libraries(${target} PRIVATE ${ARG_USES} ${ARG_PRIVATE} GTest::gmock GTest::gtest_main)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  include(GoogleTest)
  gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()
