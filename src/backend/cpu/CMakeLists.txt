halfweight_layer(
  cpu
  SOURCES interpreter.cpp
          layer.cpp
          layout.cpp
          matrix.cpp
          memory.cpp
          multiplier.cpp
          paged_attention.cpp
          processor.cpp
          slots.cpp
          timing.cpp
          weights.cpp
          kernels/avx2.cpp
          kernels/avx512.cpp
          kernels/dispatch.cpp
          kernels/portable.cpp
  USES format model sampling)
