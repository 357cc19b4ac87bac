halfweight_test(compress SOURCES eval_test.cpp masks_test.cpp prune_test.cpp quantize_test.cpp USES compress)
