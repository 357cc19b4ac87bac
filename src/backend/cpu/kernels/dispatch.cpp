#include <string>

#include "backend/cpu/kernels/kernels.h"
#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight::cpu {

const Kernels* find_kernels(std::string_view instruction_set) {
#ifdef __x86_64__
  // Every processor that has these has F16C and POPCNT too.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  if (instruction_set == "avx2" && avx2) return &kAvx2Kernels;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi2") &&
                      __builtin_cpu_supports("avx512vnni");
  if (instruction_set == "avx512" && avx512) return &kAvx512Kernels;
#endif
  return instruction_set == "portable" ? &kPortableKernels : nullptr;
}

std::string_view chosen_instruction_set() {
  const std::string wanted = environment("HALFWEIGHT_CPU_ISA");
  std::string present;
  for (const std::string_view name : kInstructionSets) {
    if (find_kernels(name) == nullptr) continue;
    if (wanted.empty() || wanted == name) return name;
    present += text(present.empty() ? "" : " or ", name);
  }
  throw InvalidArgument(
      text("HALFWEIGHT_CPU_ISA is '", wanted, "', which this machine cannot run; unset it, or use ", present));
}

}  // namespace halfweight::cpu
