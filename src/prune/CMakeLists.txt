halfweight_layer(prune
  SOURCES block_weights.cpp calibration.cpp calibration_size.cpp masks.cpp prune.cpp self_calibration.cpp
  USES engine)
