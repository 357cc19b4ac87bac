// The launches of a mixture of experts, and the memory that they work in.
#pragma once

#include <optional>

#include "backend/gpu/exec/weights.h"
#include "backend/gpu/kernels/experts/fused_experts.h"
#include "backend/gpu/kernels/experts/grouped_gemm.h"

namespace halfweight::gpu {

/// The sizes of a mixture that its memory depends on.
struct MixtureShape {
  int experts = 0;
  int chosen = 0;
  int hidden_size = 0;
  /// The channels inside an expert.
  int width = 0;

  auto operator<=>(const MixtureShape&) const = default;
};

std::vector<MixtureShape> mixture_shapes(const Plan& plan);

/// All of a model's mixtures use it in turn.
struct ExpertWorkspace {
  /// The device that the launches are planned for.
  const DeviceInfo* device = nullptr;
  Routing routing;
  /// [row][pitch]: the gathered tokens, and later the experts' outputs.
  Half* rows = nullptr;
  /// [row][pitch]: the experts' activations.
  Half* activations = nullptr;
  /// The mixture's result, or its terms.
  float* sums = nullptr;
  float* mailboxes = nullptr;
  /// See `Handover`.
  std::uint32_t* inboxes = nullptr;
};

/// Owns an `ExpertWorkspace` for steps of up to `max_tokens`. It takes no memory if there are no mixtures.
class ExpertMemory {
 public:
  ExpertMemory(const DeviceInfo& device, std::span<const MixtureShape> mixtures, int max_tokens);

  [[nodiscard]] const ExpertWorkspace& workspace() const { return workspace_; }

 private:
  std::vector<DeviceBuffer<std::byte>> buffers_;
  DeviceBuffer<float> mailboxes_;
  DeviceBuffer<float> inboxes_;
  ExpertWorkspace workspace_;
};

/// One layer's mixture with its loaded matrices; see `Mlp`.
struct Mixture {
  Router router;
  Activation activation = Activation::kSwiGlu;
  int hidden_size = 0;
  const LoadedMatrix* logits = nullptr;
  const LoadedMatrix* up = nullptr;
  const LoadedMatrix* down = nullptr;
};

struct MixtureInput {
  /// [token][pitch]: where the norm leaves its output.
  const Half* x = nullptr;
  int tokens = 0;
  /// See `RouteArguments`.
  const TokenRow* step_rows = nullptr;
  /// Whether calibration reads the gathered rows and `Routing::first_rows`, which a single token would do without.
  bool is_tapped = false;
};

/// Follows the router's GEMM, or if it has a `norm`, does that norm and the GEMM itself.
struct RouteLaunch {
  RouteArguments args;
  const PackedMatrix* router = nullptr;
  std::optional<NormArguments> norm;
};

struct GroupedGemm {
  const PackedMatrix* matrix = nullptr;
  GroupedProblem problem;
  /// If the first GEMM has this, one kernel does both GEMMs. Neither has a `matrix` then.
  std::optional<FusedExperts> fused;
};

/// In the order in which they run.
struct MixtureLaunches {
  /// Whether `route` is still to get its `norm`. Otherwise it is to get its `logits`.
  bool route_takes_norm = false;
  RouteLaunch route;
  GroupedGemm up;
  GroupedGemm down;
  std::optional<CombineArguments> combine;
  /// What the next norm adds to the residual.
  PartialSums result;
};

/// It only computes addresses and sizes, and so needs no GPU.
MixtureLaunches lower_mixture(const Mixture& mixture, const MixtureInput& input, const ExpertWorkspace& workspace);

void launch_route(const RouteLaunch& route, Stream stream);
void launch_grouped(const GroupedGemm& gemm, Stream stream);

}  // namespace halfweight::gpu
