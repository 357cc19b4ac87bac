halfweight_test(checkpoint
  SOURCES checkpoint_test.cpp json_test.cpp safetensors_test.cpp encodings_test.cpp quantized_test.cpp tensor_test.cpp
  USES checkpoint)
