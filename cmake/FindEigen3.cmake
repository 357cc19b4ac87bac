# Eigen is only headers, so this finds the Python package's copy, the system's and a bare folder of them alike.
find_path(Eigen3_INCLUDE_DIR Eigen/Cholesky HINTS ${Eigen3_HINT}/include PATH_SUFFIXES eigen3)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  Eigen3
  REQUIRED_VARS Eigen3_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Run `pip install cmeel-eigen`, or install your system's Eigen package.")

if(Eigen3_FOUND AND NOT TARGET Eigen3::Eigen)
  add_library(Eigen3::Eigen INTERFACE IMPORTED)
  target_include_directories(Eigen3::Eigen INTERFACE ${Eigen3_INCLUDE_DIR})
endif()
