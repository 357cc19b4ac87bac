halfweight_layer(checkpoint
  SOURCES checkpoint.cpp checkpoint_writer.cpp file.cpp json.cpp safetensors.cpp safetensors_writer.cpp
          strided_copy.cpp tensor.cpp tensor_source.cpp encodings/bitmask.cpp encodings/encodings.cpp encodings/masked.cpp
          quantized/awq.cpp quantized/compressed_tensors.cpp quantized/forms.cpp quantized/fp8.cpp quantized/gptq.cpp
          quantized/mxfp4.cpp quantized/part_cache.cpp quantized/quantized_tensor.cpp quantized/row_major.cpp
          quantized/scheme.cpp quantized/transposed.cpp
  USES base format
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
