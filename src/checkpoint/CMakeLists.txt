halfweight_layer(checkpoint
  SOURCES bitmask.cpp checkpoint.cpp checkpoint_writer.cpp file.cpp json.cpp masked.cpp safetensors.cpp
          safetensors_writer.cpp sparse_tensor.cpp tensor.cpp
  USES base
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
