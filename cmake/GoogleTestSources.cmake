# For a machine without GoogleTest: builds it from the sources that scripts/fetch-googletest.sh puts in a folder on
# CMAKE_PREFIX_PATH, under the target names of its own package.

find_path(HALFWEIGHT_GTEST_SOURCES src/gtest-all.cc PATH_SUFFIXES src/gtest_vendor)
find_path(HALFWEIGHT_GMOCK_SOURCES src/gmock-all.cc PATH_SUFFIXES src/gmock_vendor)
if(NOT HALFWEIGHT_GTEST_SOURCES OR NOT HALFWEIGHT_GMOCK_SOURCES)
  message(FATAL_ERROR "GoogleTest was not found: install it with GoogleMock (Debian: libgmock-dev), or use `make test`")
endif()

find_package(Threads REQUIRED)
add_library(googletest STATIC ${HALFWEIGHT_GTEST_SOURCES}/src/gtest-all.cc ${HALFWEIGHT_GMOCK_SOURCES}/src/gmock-all.cc
                              ${HALFWEIGHT_GTEST_SOURCES}/src/gtest_main.cc)
target_include_directories(
  googletest SYSTEM
  PUBLIC ${HALFWEIGHT_GTEST_SOURCES}/include ${HALFWEIGHT_GMOCK_SOURCES}/include
  PRIVATE ${HALFWEIGHT_GTEST_SOURCES} ${HALFWEIGHT_GMOCK_SOURCES})
target_link_libraries(googletest PUBLIC Threads::Threads)
foreach(name gtest gtest_main gmock)
  add_library(GTest::${name} ALIAS googletest)
endforeach()
