#pragma once

#include <string>
#include <string_view>

namespace halfweight::cpu {

/// Returns a name such as "AMD EPYC (avx2, 2 threads)".
std::string describe_processor(std::string_view instruction_set);

}  // namespace halfweight::cpu
