halfweight_layer(model
  SOURCES decoder.cpp model.cpp plan.cpp stacking.cpp
          families/chatglm.cpp families/families.cpp families/llama.cpp families/mistral.cpp families/opt.cpp
          families/qwen2.cpp families/qwen3.cpp families/rope.cpp families/settings.cpp
  USES base checkpoint)
