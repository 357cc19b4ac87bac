halfweight_layer(compress
  SOURCES admm.cpp block_weights.cpp calibration.cpp calibration_size.cpp drift.cpp gptq.cpp grid_search.cpp
          inputs.cpp masks.cpp methods.cpp pipeline.cpp prune.cpp quality.cpp quantize.cpp quantized_writer.cpp
          reconstruction.cpp self_calibration.cpp sparsegpt.cpp
  USES eval)
