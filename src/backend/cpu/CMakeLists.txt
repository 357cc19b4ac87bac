halfweight_layer(
  cpu
  SOURCES experts.cpp
          groups.cpp
          interpreter.cpp
          layer.cpp
          layout.cpp
          matrix.cpp
          multiplier.cpp
          paged_attention.cpp
          panels.cpp
          planes.cpp
          processor.cpp
          slots.cpp
          timing.cpp
          weights.cpp
          kernels/avx2.cpp
          kernels/avx512.cpp
          kernels/dispatch.cpp
          kernels/portable.cpp
          pruning/algebra.cpp
          pruning/solvers.cpp
          pruning/workbench.cpp
  USES format model sampling
  PRIVATE Eigen3::Eigen)
set_source_files_properties(pruning/algebra.cpp PROPERTIES COMPILE_DEFINITIONS "EIGEN_DONT_PARALLELIZE;EIGEN_MPL2_ONLY")
# Each of these compiles the same headers for its own instruction set.
set_source_files_properties(kernels/avx2.cpp kernels/avx512.cpp kernels/portable.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
