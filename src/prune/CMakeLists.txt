halfweight_layer(prune
  SOURCES block_weights.cpp calibration.cpp calibration_size.cpp embedder.cpp masks.cpp prune.cpp quality.cpp
          self_calibration.cpp sparsegpt.cpp
  USES eval)
