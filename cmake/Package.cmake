# The installed library, for find_package(halfweight): all layers in one shared object, so that a program needs none
# of the packages that we build with.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

get_property(layers GLOBAL PROPERTY HALFWEIGHT_LAYERS)
list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
add_library(halfweight SHARED ${objects})
add_library(halfweight::halfweight ALIAS halfweight)
target_link_libraries(halfweight PRIVATE ${layers})
target_link_options(halfweight PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
target_compile_features(halfweight PUBLIC cxx_std_20)
target_include_directories(halfweight PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(
  halfweight
  PROPERTIES LINKER_LANGUAGE CXX
             VERSION ${PROJECT_VERSION}
             SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
             INSTALL_RPATH_USE_LINK_PATH ON)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/halfweight)
write_basic_package_version_file(halfweight-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS halfweight EXPORT halfweight)
install(DIRECTORY include/halfweight TYPE INCLUDE)
install(EXPORT halfweight NAMESPACE halfweight:: FILE halfweight-config.cmake DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/halfweight-config-version.cmake DESTINATION ${package_folder})
