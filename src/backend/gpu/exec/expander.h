// Expands packed weights into scratch memory, for the GEMMs that cannot read them packed.
//
// Memory limits an expansion, and arithmetic the GEMM before it. So there are two buffers: while a GEMM reads one, a
// stream of lower priority fills the other for the next GEMM, on the SMs that the first leaves idle as it ends.
#pragma once

#include <array>
#include <optional>

#include "backend/gpu/kernels/gemm/packed_matrix.h"

namespace halfweight::gpu {

/// The rows of a matrix that are expanded at once.
struct Slab {
  const PackedMatrix* matrix = nullptr;
  int first_row = 0;
  int rows = 0;
  /// If set, the slab is the whole matrix, rounded to FP8 tiles with these scales. Otherwise it has 16-bit rows.
  const float* fp8_scales = nullptr;

  bool operator==(const Slab&) const = default;
};

/// All calls must be for one stream. Its work may be captured as a graph, whose last call must name no next slab.
class Expander {
 public:
  /// Makes room for a slab. Only one that is to be expanded `ahead` needs both buffers.
  void reserve(std::size_t bytes, bool ahead);

  /// Returns where the stream's next kernel finds the slab. It stays there until the next call, which must be for
  /// `next` if that has a matrix.
  template <typename T>
  const T* expand(const Slab& slab, const Slab& next, Stream stream) {
    return reinterpret_cast<const T*>(prepare(slab, next, stream));
  }

 private:
  struct Background {
    Background();

    /// It has CUDA's default priority, which is below that of an `OwnedStream`.
    Owned<cudaStream_t, cudaStreamDestroy> stream;
    Event may_start = make_event();
    Event done = make_event();
  };

  const std::byte* prepare(const Slab& slab, const Slab& next, Stream stream);

  std::array<DeviceBuffer<std::byte>, 2> buffers_;
  /// The slab that the background stream was last given, until it is used, and the buffer that it goes to.
  Slab ahead_;
  std::size_t ahead_buffer_ = 0;
  std::optional<Background> background_;
};

}  // namespace halfweight::gpu
