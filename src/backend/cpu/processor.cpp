#include "backend/cpu/processor.h"

#include <fstream>

#include "base/parallel.h"
#include "base/text.h"

namespace halfweight::cpu {

std::string describe_processor(std::string_view instruction_set) {
  std::ifstream in("/proc/cpuinfo");
  std::string name;
  for (std::string line; name.empty() && std::getline(in, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) name = line.substr(colon + 2);
  }
  return text(name.empty() ? "CPU" : name, " (", instruction_set, ", ", thread_count(),
              thread_count() == 1 ? " thread)" : " threads)");
}

}  // namespace halfweight::cpu
