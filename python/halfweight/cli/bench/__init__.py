"""The flags and the printed reports of the `bench` commands. `halfweight.bench` and the C++ library measure."""
