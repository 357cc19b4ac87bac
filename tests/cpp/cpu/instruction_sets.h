#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <optional>
#include <string>

#include "backend/cpu/kernels/kernels.h"

namespace halfweight::test {

/// Tests that run with each instruction set that the machine has.
class InstructionSetTest : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override {
    if (cpu::find_kernels(GetParam()) == nullptr) GTEST_SKIP() << "this machine lacks " << GetParam();
  }
  static const cpu::Kernels& kernels() { return *cpu::find_kernels(GetParam()); }
};

inline auto all_instruction_sets() { return testing::ValuesIn(cpu::kInstructionSets); }
inline std::string instruction_set_label(const testing::TestParamInfo<std::string_view>& info) {
  return std::string(info.param);
}

/// Sets HALFWEIGHT_CPU_ISA for as long as it lives.
class ForcedInstructionSet {
 public:
  explicit ForcedInstructionSet(std::string_view name) {
    if (const char* value = std::getenv(kVariable)) before_ = value;
    setenv(kVariable, std::string(name).c_str(), 1);
  }
  ForcedInstructionSet(const ForcedInstructionSet&) = delete;
  ForcedInstructionSet& operator=(const ForcedInstructionSet&) = delete;
  ~ForcedInstructionSet() { before_ ? setenv(kVariable, before_->c_str(), 1) : unsetenv(kVariable); }

 private:
  static constexpr const char* kVariable = "HALFWEIGHT_CPU_ISA";
  std::optional<std::string> before_;
};

}  // namespace halfweight::test
