// Scratch memory for layers that run on other people's streams. All layers share it, but never two things that can run
// at once: each stream has its own, and so has each stream of each captured graph, since a graph can be replayed on
// any stream, beside any other.
//
// A capture takes a spare that was made when a layer was added or last ran with as many tokens. If there is none, one
// is made on a stream outside the capture. Either way the graph holds only kernels, and owns what they refer to.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "backend/gpu/exec/gemm_runner.h"
#include "backend/gpu/runtime/graph.h"

namespace halfweight::gpu {

/// Thread-safe. Callers hold a `DeviceScope` and a `RelaxedScope`.
class ScratchPool {
 public:
  /// Get it as `context.shared<ScratchPool>()`: there is one for each GPU.
  explicit ScratchPool(Context& context) : context_(context) {}
  /// The most tokens that the matrix takes in one call, which bounds the scratch memory.
  static int max_tokens(const PackedMatrix& matrix);

  void add(const PackedMatrix& matrix);
  /// Waits for the work that has been queued. With the last matrix, the pool frees its memory.
  void remove(const PackedMatrix& matrix) noexcept;

  /// Calls `enqueue`, which queues work on `stream` for an added matrix and at most `tokens` tokens. The pointer owns
  /// all else that the work reads.
  void run(const std::shared_ptr<const PackedMatrix>& matrix, int tokens, cudaStream_t stream,
           const std::function<void(const GemmRunner&, Stream)>& enqueue);

 private:
  /// Serves the first `matrices` that were ever added, up to `tokens` each.
  struct Scratch {
    std::unique_ptr<GemmRunner> runner;
    std::uint64_t matrices = 0;
    int tokens = 0;
  };
  struct StreamScratch {
    Scratch scratch;
    Event idle = make_event();
  };
  struct Recording {
    /// For each stream, the last entry is in use. Kernels that were captured earlier refer to the others.
    std::map<cudaStream_t, std::vector<Scratch>> scratch;
    std::set<std::shared_ptr<const PackedMatrix>> matrices;
  };

  [[nodiscard]] bool serves(const Scratch& scratch, int tokens) const;
  [[nodiscard]] Scratch make_scratch(int tokens) const;
  void prepare_spare(int tokens);
  StreamScratch& scratch_of(cudaStream_t stream, int tokens);
  std::shared_ptr<Recording> recording_of(const Capture& capture);
  const Scratch& scratch_for(Recording& recording, cudaStream_t stream, int tokens);

  Context& context_;
  /// Held while work is queued, too: two threads must not interleave the kernels of their GEMMs on one stream.
  std::mutex mutex_;
  Tuning tuning_;
  std::set<const PackedMatrix*> matrices_;
  std::uint64_t added_ = 0;
  /// These are found by the ids of streams and of captures. Unlike a handle, an id is never used again.
  std::map<unsigned long long, StreamScratch> streams_;
  std::map<unsigned long long, std::weak_ptr<Recording>> recordings_;
  /// Scratch memory that waits for a capture, by the tokens that it serves.
  std::map<int, Scratch> spares_;
};

}  // namespace halfweight::gpu
