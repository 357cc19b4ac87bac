// write_tiny_model FOLDER
#include "support/tiny_model.h"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test, as it should.
  if (argc != 2) return EXIT_FAILURE;
  halfweight::test::write_tiny_checkpoint(argv[1]);
  return EXIT_SUCCESS;
}
