halfweight_test(checkpoint
  SOURCES checkpoint_test.cpp json_test.cpp safetensors_test.cpp sparse_tensor_test.cpp tensor_test.cpp
  USES checkpoint)
