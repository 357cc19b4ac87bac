#include "backend/cpu/processor.h"

#include <fstream>

#include "base/parallel.h"
#include "base/text.h"

namespace halfweight::cpu {
namespace {

std::string model_name() {
  std::ifstream in("/proc/cpuinfo");
  for (std::string line; std::getline(in, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

}  // namespace

std::string describe_processor(std::string_view instruction_set) {
  return text(model_name(), " (", instruction_set, ", ", thread_count(),
              thread_count() == 1 ? " thread)" : " threads)");
}

}  // namespace halfweight::cpu
