# The Python package of nlohmann/json ships no CMake files, so this finds it and the system's copy alike by the header.
find_path(nlohmann_json_INCLUDE_DIR nlohmann/json.hpp HINTS ${nlohmann_json_HINT}/include)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  nlohmann_json
  REQUIRED_VARS nlohmann_json_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Run `pip install nlohmann-json`, or install your system's nlohmann/json package.")

if(nlohmann_json_FOUND AND NOT TARGET nlohmann_json::nlohmann_json)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE ${nlohmann_json_INCLUDE_DIR})
endif()
