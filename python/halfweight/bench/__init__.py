"""What only benchmarks need. The `bench` commands in `cli.bench` print its results, and the C++ library's timings."""
