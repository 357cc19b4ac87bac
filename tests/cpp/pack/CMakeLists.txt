halfweight_test(pack SOURCES pack_test.cpp USES pack)
