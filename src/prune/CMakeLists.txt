halfweight_layer(prune
  SOURCES admm.cpp block_weights.cpp calibration.cpp calibration_size.cpp masks.cpp methods.cpp prune.cpp
          quality.cpp reconstruction.cpp self_calibration.cpp sparsegpt.cpp
  USES eval)
