halfweight_test(prune SOURCES masks_test.cpp prune_test.cpp USES prune)
