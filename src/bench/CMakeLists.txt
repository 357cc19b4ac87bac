halfweight_layer(bench
  SOURCES attention.cpp decode.cpp linear.cpp profile.cpp profiled_model.cpp step.cpp tune.cpp
          synthetic/models.cpp synthetic/tensors.cpp
  USES engine)
