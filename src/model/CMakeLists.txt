halfweight_layer(model
  SOURCES decoder.cpp expert_layouts.cpp model.cpp plan.cpp stacking.cpp
          families/chatglm.cpp families/families.cpp families/gemma.cpp families/gpt_oss.cpp families/granite.cpp
          families/llama.cpp families/mistral.cpp families/olmo2.cpp families/opt.cpp families/phi3.cpp
          families/qwen2.cpp families/qwen3.cpp families/rope.cpp families/settings.cpp families/smollm3.cpp
  USES base checkpoint)
