#pragma once

#include <gtest/gtest.h>

#include "backend/gpu/gpu.h"
#include "backend/gpu/runtime/context.h"

namespace halfweight::test {

inline gpu::Context& context() { return gpu::Context::of(gpu::kDefaultGpu); }
inline bool runs(gpu::KernelSet set) { return context().device().kernel_set == set; }

/// A test that needs a GPU. Its stream is made at first use, since some tests must start without a `Context`.
class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!gpu::obstacle().empty()) GTEST_SKIP() << gpu::obstacle();
  }

  [[nodiscard]] gpu::Stream stream() const {
    if (stream_.get().context == nullptr) stream_ = gpu::OwnedStream(context());
    return stream_.get();
  }

 private:
  mutable gpu::OwnedStream stream_;
};

}  // namespace halfweight::test
