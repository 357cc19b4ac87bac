halfweight_test(bench SOURCES bench_test.cpp USES bench)
