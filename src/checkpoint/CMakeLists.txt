halfweight_layer(checkpoint
  SOURCES checkpoint.cpp checkpoint_writer.cpp file.cpp json.cpp safetensors.cpp safetensors_writer.cpp tensor.cpp
  USES base
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
