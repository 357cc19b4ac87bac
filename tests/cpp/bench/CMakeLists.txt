halfweight_test(bench SOURCES bench_test.cpp synthetic_test.cpp USES bench)
