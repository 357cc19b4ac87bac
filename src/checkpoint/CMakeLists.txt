halfweight_layer(checkpoint
  SOURCES checkpoint.cpp checkpoint_writer.cpp file.cpp json.cpp safetensors.cpp safetensors_writer.cpp tensor.cpp
          tensor_source.cpp encodings/bitmask.cpp encodings/encodings.cpp encodings/masked.cpp
  USES base
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
