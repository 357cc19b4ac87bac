#pragma once

#include <gtest/gtest.h>

#include <string>

#include "halfweight/options.h"
#include "support/tiny_model.h"

namespace halfweight::test {

/// A test with a tiny checkpoint, for each of `kDevices`.
class OnEachDevice : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (GetParam() == Device::kCuda && !cuda_available()) GTEST_SKIP() << "no GPU";
    write_tiny_checkpoint(folder());
  }

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_.path(); }

  static EngineOptions on_device(EngineOptions options = {}) {
    options.device = GetParam();
    return options;
  }

 private:
  TempFolder folder_;
};

inline constexpr std::array kDevices = {Device::kCpu, Device::kCuda};

// NOLINTNEXTLINE(modernize-use-string-view): GoogleTest wants a string.
inline std::string device_name(const testing::TestParamInfo<Device>& info) {
  return info.param == Device::kCpu ? "cpu" : "cuda";
}

}  // namespace halfweight::test
