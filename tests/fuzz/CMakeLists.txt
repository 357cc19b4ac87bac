if(NOT HALFWEIGHT_SANITIZE OR NOT CMAKE_CXX_COMPILER_ID MATCHES Clang)
  message(FATAL_ERROR "The fuzzers need Clang and -DHALFWEIGHT_SANITIZE=ON: use `make fuzz`")
endif()

add_library(halfweight_fuzz_readers STATIC readers.cpp)
halfweight_test_code(halfweight_fuzz_readers model)
target_include_directories(halfweight_fuzz_readers PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_options(halfweight_fuzz_readers PUBLIC -fsanitize=fuzzer)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_executable(bytes_fuzzer bytes_fuzzer.cpp)
halfweight_test_code(bytes_fuzzer fuzz_readers)

add_executable(folder_fuzzer folder_fuzzer.cpp)
halfweight_test_code(folder_fuzzer fuzz_readers)
target_link_libraries(folder_fuzzer PRIVATE nlohmann_json::nlohmann_json)
# The branches of the mutator must not count as coverage.
set_source_files_properties(folder_fuzzer.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link,undefined)
