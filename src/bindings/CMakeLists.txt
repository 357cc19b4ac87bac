# The layers are linked in, so the module is one file that needs nothing else of ours.
nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS
  module.cpp bench.cpp compress.cpp conversion.cpp engine.cpp eval.cpp inspect.cpp pack.cpp packed_linear.cpp)
get_property(layers GLOBAL PROPERTY HALFWEIGHT_LAYERS)
target_link_libraries(_native PRIVATE ${layers})
target_compile_definitions(_native PRIVATE HALFWEIGHT_VERSION="${PROJECT_VERSION}")
target_compile_options(_native PRIVATE ${HALFWEIGHT_WARNINGS})
# The CUDA runtime inside must not meet the one that PyTorch loads.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

# Without pip: cmake --install BUILD --component python --prefix python
install(TARGETS _native LIBRARY DESTINATION halfweight COMPONENT python EXCLUDE_FROM_ALL)
