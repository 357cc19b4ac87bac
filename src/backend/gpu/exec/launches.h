// The list of launches that a step consists of. lower.h makes it, fuse.h may shorten it, and `Executor` queues it.
#pragma once

#include <variant>

#include "backend/calibration.h"
#include "backend/gpu/exec/experts.h"
#include "backend/gpu/exec/fp8_runner.h"
#include "backend/gpu/exec/gemm_runner.h"
#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/elementwise/elementwise.h"
#include "backend/gpu/kernels/norm/norm.h"

namespace halfweight::gpu {

struct GatherLaunch {
  GatherArguments args;
  int rows = 0;
};

struct NormLaunch {
  NormArguments args;
  int tokens = 0;
  /// Whether its output goes straight to the `Fp8Gemm` that follows, and not to `args.out`.
  bool feeds_fp8 = false;
};

struct AttentionLaunch {
  AttentionArguments args;
  StepShape step;
};

/// Adds up a GEMM's partial sums into `out`, in fp32.
struct SumLaunch {
  PartialSums partials;
  int tokens = 0;
  float* out = nullptr;
  /// See `launch_sum`.
  float cap = 0;
};

/// Shows the next GEMM's input to calibration.
struct TapLaunch {
  Tap* tap = nullptr;
  GpuTapInput input;
};

/// One operation of a step, with all its addresses and sizes. If a `Gemm` leaves partial sums, only the launch that
/// follows it reads them.
struct Launch {
  std::variant<Gemm, GatherLaunch, NormLaunch, AttentionLaunch, SumLaunch, TapLaunch, Fp8Gemm, RouteLaunch, GroupedGemm,
               CombineArguments>
      work;
  /// When a step is profiled, where the GPU notes the time at which the work can begin.
  std::uint64_t* stamp = nullptr;
};

}  // namespace halfweight::gpu
