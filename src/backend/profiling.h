// What the benchmarks ask of a back end beyond serving: the time line of a step.
#pragma once

#include "backend/backend.h"
#include "halfweight/techniques.h"
#include "model/plan.h"

namespace halfweight {

/// The embedding counts as a norm, and an activation as part of its GEMM.
enum class Phase : std::uint8_t { kNorm, kGemm, kAttention, kSampling, kEnd };

/// A phase lasts from its mark to the next. A step's last mark is a `kEnd`.
struct PhaseMark {
  Phase phase = Phase::kEnd;
  /// The matrix that a GEMM multiplies by, that a norm feeds, or whose output attention or sampling reads.
  MatrixId matrix = 0;
  /// From any origin. Marks that different blocks of a kernel note can be slightly out of order.
  std::int64_t nanoseconds = 0;
};

class ProfilingBackend : public Backend {
 public:
  /// Whether the steps that are submitted from now on note when their phases begin, which slows them a little.
  virtual void set_profiling(bool on) = 0;
  /// The marks of the step that was collected last, if it was profiled.
  [[nodiscard]] virtual std::vector<PhaseMark> marks() const = 0;
  /// Fills the cache with copies of its first pages, where the speed depends on what it holds: a GPU draws less power
  /// for zeros, and so runs faster. No step may be in flight.
  virtual void repeat_pages(int /*pages*/) {}
};

/// As `make_backend`. The CPU ignores the techniques.
std::unique_ptr<ProfilingBackend> make_profiling_backend(Device device, const Plan& plan, const TensorSource& tensors,
                                                         const BackendOptions& options, const Progress& progress,
                                                         const Techniques& techniques);

}  // namespace halfweight
