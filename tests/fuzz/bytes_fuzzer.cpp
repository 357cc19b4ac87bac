// Mutates bytes. An input is read as JSON, as a safetensors file, and as one whose header is the input's first line.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "checkpoint/checkpoint.h"
#include "fuzz/libfuzzer.h"
#include "fuzz/readers.h"
#include "support/temp_folder.h"

namespace halfweight::fuzz {
namespace {

constexpr std::string_view kSeed =
    R"({"__metadata__":{"format":"pt"},"a":{"dtype":"F16","shape":[2,2],"data_offsets":[0,8]},)"
    R"("b":{"dtype":"F32","shape":[],"data_offsets":[8,12]}})"
    "\n0123456789ab";

void read_as_weights(std::string_view bytes) {
  static const test::TempFolder kFolder;
  test::write_file(kFolder.path() / kWeightsName, bytes);
  read_checkpoint(kFolder.path());
}

void run(std::string_view input) {
  read_as_weights(input);
  const std::string_view line = input.substr(0, input.find('\n'));
  read_json(line);
  read_as_weights(with_length(line).append(input.substr(std::min(line.size() + 1, input.size()))));
}

}  // namespace
}  // namespace halfweight::fuzz

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  halfweight::fuzz::run({reinterpret_cast<const char*>(data), size});
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size, unsigned seed) {
  namespace fuzz = halfweight::fuzz;
  return seed % fuzz::kSeedPeriod == 0 ? fuzz::put(fuzz::kSeed, data, max_size)
                                       : LLVMFuzzerMutate(data, size, max_size);
}
