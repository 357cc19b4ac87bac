add_executable(write_tiny_model write_tiny_model.cpp)
target_include_directories(write_tiny_model PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
target_compile_options(write_tiny_model PRIVATE ${HALFWEIGHT_WARNINGS} -O0)
target_link_libraries(write_tiny_model PRIVATE halfweight_model)

add_test(NAME Package.TheExampleBuildsAndRunsAgainstTheInstalledLibrary
         COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DWORK=${CMAKE_CURRENT_BINARY_DIR}/work
                 -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/generate -DWRITE_MODEL=$<TARGET_FILE:write_tiny_model>
                 -DCOMPILER=${CMAKE_CXX_COMPILER} "-DFLAGS=${CMAKE_CXX_FLAGS}" "-DGENERATOR=${CMAKE_GENERATOR}"
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
