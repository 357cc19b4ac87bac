# Each folder of src/ is a static library that links only to the layers below it.

# A switch that misses a case is an error, so that the compiler finds every place that a new codec or activation needs.
set(HALFWEIGHT_WARNINGS $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -Werror=switch>)

# The standard library takes half of the time of a typical source, so its headers are parsed once for all layers.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/standard_headers.cpp CONTENT "")
add_library(halfweight_standard_headers OBJECT ${PROJECT_BINARY_DIR}/standard_headers.cpp)
set(headers algorithm array cmath filesystem functional iomanip map memory mutex numeric optional random set span
            sstream string unordered_map variant vector)
list(TRANSFORM headers REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
target_precompile_headers(halfweight_standard_headers PRIVATE ${headers})

# halfweight_layer(NAME SOURCES ... [USES ...] [PRIVATE ...]) defines halfweight_NAME.
function(halfweight_layer name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;PRIVATE" ${ARGN})
  set(target halfweight_${name})
  add_library(${target} STATIC ${ARG_SOURCES})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                              $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
  target_compile_options(${target} PRIVATE ${HALFWEIGHT_WARNINGS})
  # A layer of one source gains little, and is thus free to have flags that the headers were not compiled with.
  list(LENGTH ARG_SOURCES count)
  if(count GREATER 1)
    target_precompile_headers(${target} REUSE_FROM halfweight_standard_headers)
  endif()
  list(TRANSFORM ARG_USES PREPEND halfweight_)
  target_link_libraries(${target} PUBLIC ${ARG_USES} PRIVATE ${ARG_PRIVATE})
  set_property(GLOBAL APPEND PROPERTY HALFWEIGHT_LAYERS ${target})
  if(HALFWEIGHT_SANITIZE)
    halfweight_sanitized_copy(${target} SOURCES ${ARG_SOURCES} USES ${ARG_USES} PRIVATE ${ARG_PRIVATE})
  endif()
endfunction()

# Sets up a target of test code, which links to the layers that follow it or to their sanitized copies. Its sources are
# compiled as one, so that GoogleTest is parsed and instantiated once: their file-local names must differ.
function(halfweight_test_code target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  target_compile_options(${target} PRIVATE ${HALFWEIGHT_WARNINGS})
  foreach(layer ${ARGN})
    if(TARGET halfweight_${layer}_sanitized)
      string(APPEND layer _sanitized)
    endif()
    target_link_libraries(${target} PUBLIC halfweight_${layer})
  endforeach()
endfunction()

# halfweight_test(NAME SOURCES ... USES ... [PRIVATE ...] [PREFIX P]) defines the GoogleTest program NAME_test. CTest
# puts P before the names of its tests.
function(halfweight_test name)
  cmake_parse_arguments(ARG "" "PREFIX" "SOURCES;USES;PRIVATE" ${ARGN})
  set(target ${name}_test)
  add_executable(${target} ${ARG_SOURCES} ${PROJECT_SOURCE_DIR}/tests/cpp/support/private_cache.cpp)
  halfweight_test_code(${target} ${ARG_USES})
  # Optimizing GoogleTest's macros takes longer than the tests run.
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-Og>)
  target_link_libraries(${target} PRIVATE ${ARG_PRIVATE} GTest::gmock GTest::gtest_main)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  list(TRANSFORM ARG_PREFIX PREPEND "TEST_PREFIX;" OUTPUT_VARIABLE prefix)
  include(GoogleTest)
  gtest_discover_tests(${target} ${prefix} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()
