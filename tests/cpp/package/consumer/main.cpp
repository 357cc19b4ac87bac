// Every public header compiles as installed, work runs in the library, and its exceptions arrive with their types.
#include <halfweight/bench.h>
#include <halfweight/engine.h>
#include <halfweight/inspect.h>
#include <halfweight/prune.h>
#include <halfweight/tune.h>

#include <cstdlib>
#include <iostream>

int main() {
  const halfweight::EngineOptions options{.device = halfweight::Device::kCpu};
  const auto report = halfweight::bench_linear(halfweight::MatrixShape{.rows = 64, .columns = 256}, {1}, options);
  std::cout << "distance from the dense product: " << report.batches.at(0).error << '\n';
  if (!(report.batches.at(0).error < 0.01)) return EXIT_FAILURE;

  try {
    const halfweight::Engine engine("no-such-folder", options);
  } catch (const halfweight::Error& error) {
    std::cout << "refused: " << error.what() << '\n';
    return EXIT_SUCCESS;
  }
  return EXIT_FAILURE;
}
