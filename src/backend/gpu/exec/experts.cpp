#include "backend/gpu/exec/experts.h"

#include <algorithm>

namespace halfweight::gpu {
namespace {

RoutingShape routing_shape(const DeviceInfo& device, int tokens, int experts, int chosen) {
  return {tokens, experts, chosen, choose_chunk_rows(device, tokens, experts, chosen)};
}

/// Terms that lie as [term][token][pitch], as the partial sums of a GEMM with one band and a split for each term.
PartialSums terms_as_sums(const float* data, int terms, int tokens, int pitch) {
  const StreamK schedule{.band_rows = pitch,
                         .chunk_tokens = tokens,
                         .chunks = 1,
                         .items_per_band = terms,
                         .items = terms,
                         .splits = terms};
  return {.data = data, .schedule = schedule, .pitch = pitch};
}

/// Completes the launches for the kernel of fused_experts.h.
void fuse_gemms(const Mixture& mixture, const ExpertWorkspace& workspace, const fused::Layout& layout,
                MixtureLaunches& launches) {
  RouteArguments& route = launches.route.args;
  route.handover = {.inboxes = workspace.inboxes,
                    .blocks = workspace.device->multiprocessors,
                    .activations = workspace.activations,
                    .pitch = pitch_of(mixture.down->packed.columns)};
  launches.up.fused = {.shape = route.shape,
                       .layout = layout,
                       .up = &mixture.up->packed,
                       .down = &mixture.down->packed,
                       .up_bias = mixture.up->bias.data(),
                       .down_bias = mixture.down->bias.data(),
                       .activation = mixture.activation,
                       .x = route.x,
                       .weights = workspace.routing.weights,
                       .handover = route.handover,
                       .terms = workspace.sums,
                       .mailboxes = workspace.mailboxes};
  launches.result = terms_as_sums(workspace.sums, route.shape.chosen, route.shape.tokens, route.pitch);
}

/// Completes the launches for two grouped GEMMs.
void group_gemms(const Mixture& mixture, const ExpertWorkspace& workspace, bool is_tapped, MixtureLaunches& launches) {
  RouteArguments& route = launches.route.args;
  const RoutingShape& shape = route.shape;
  const PackedMatrix& down = mixture.down->packed;
  const bool is_large = shape.chunk_rows == kLargeChunk;
  const bool gemm_gathers = is_large && !is_tapped;
  const bool writes_terms = can_write_terms(shape.chunk_rows);
  route.sorts = shape.tokens > 1 || is_tapped;
  if (route.sorts && !gemm_gathers) route.gathered = workspace.rows;
  launches.up = {
      &mixture.up->packed,
      {.shape = shape,
       .routing = workspace.routing,
       .expert_rows = 2 * pitch_of(down.columns),
       .x = route.sorts ? workspace.rows : route.x,
       .shares_x = !route.sorts,
       .epilogue = {.bias = mixture.up->bias.data(), .activation = mixture.activation, .out = workspace.activations},
       .mailboxes = workspace.mailboxes,
       .ungathered = gemm_gathers ? route.x : nullptr}};
  launches.down = {&down,
                   {.shape = shape,
                    .routing = workspace.routing,
                    .expert_rows = route.pitch,
                    .x = workspace.activations,
                    .epilogue = {.bias = mixture.down->bias.data(), .out = writes_terms ? nullptr : workspace.rows},
                    .terms = workspace.sums,
                    .mailboxes = workspace.mailboxes,
                    .follows = true}};
  launches.result = terms_as_sums(workspace.sums, writes_terms ? shape.chosen : 1, shape.tokens, route.pitch);
  if (writes_terms) return;
  // Rounding halves what the next norm reads, and lets it take a faster kernel. Dense GEMMs of this size round too.
  const bool rounds = is_large && down.dtype == DType::kBFloat16;
  launches.combine = {shape, workspace.routing, workspace.rows, route.pitch, down.dtype, workspace.sums, rounds};
  if (rounds) launches.result.schedule.sum_type = DType::kBFloat16;
}

}  // namespace

std::vector<MixtureShape> mixture_shapes(const Plan& plan) {
  std::vector<MixtureShape> shapes;
  for (const Block& block : plan.blocks) {
    const std::optional<Router>& router = block.mlp.router;
    if (!router) continue;
    const MixtureShape shape{router->experts, router->chosen, plan.hidden_size, plan.matrices[block.mlp.down].columns};
    if (std::ranges::find(shapes, shape) == shapes.end()) shapes.push_back(shape);
  }
  return shapes;
}

ExpertMemory::ExpertMemory(const DeviceInfo& device, std::span<const MixtureShape> mixtures, int max_tokens) {
  if (mixtures.empty()) return;
  std::size_t choices = 0;
  std::size_t experts = 0;
  std::size_t chunks = 0;
  std::size_t rows = 0;
  std::size_t activations = 0;
  std::size_t sums = 0;
  const auto raise = [](std::size_t& most, std::size_t count, int pitch = 1) { most = std::max(most, count * pitch); };
  for (const MixtureShape& mixture : mixtures) {
    const int pitch = pitch_of(mixture.hidden_size);
    const int most_choices = max_tokens * mixture.chosen;
    raise(choices, round_up(most_choices, kChoicesAtOnce));
    raise(experts, mixture.experts);
    raise(rows, most_choices, pitch);
    raise(activations, most_choices, pitch_of(mixture.width));
    // These two depend on the size of the chunks, and so need not be largest in the largest step.
    for (int tokens = 1; tokens <= max_tokens; ++tokens) {
      const RoutingShape shape = routing_shape(device, tokens, mixture.experts, mixture.chosen);
      raise(chunks, shape.most_chunks());
      const bool may_write_terms = can_write_terms(shape.chunk_rows) || tokens <= fused::kMaxTokens;
      raise(sums, may_write_terms ? shape.choices() : tokens, pitch);
    }
  }
  const auto allocate = [&]<typename T>(T*& to, std::size_t count) {
    to = reinterpret_cast<T*>(buffers_.emplace_back(count * sizeof(T)).data());
  };
  Routing& routing = workspace_.routing;
  allocate(routing.experts, choices);
  allocate(routing.weights, choices);
  allocate(routing.rows, choices);
  allocate(routing.terms, choices);
  allocate(routing.first_rows, experts + 1);
  allocate(routing.chunks, chunks);
  allocate(routing.chunk_count, 1);
  allocate(workspace_.rows, rows);
  allocate(workspace_.activations, activations);
  allocate(workspace_.sums, sums);
  inboxes_ = make_mailboxes(std::size_t{kInboxWords} * device.multiprocessors);
  workspace_.inboxes = reinterpret_cast<std::uint32_t*>(inboxes_.data());
  mailboxes_ = make_mailboxes(std::max(grouped_mailbox_floats(device), fused::mailbox_floats(device)));
  workspace_.mailboxes = mailboxes_.data();
  workspace_.device = &device;
}

MixtureLaunches lower_mixture(const Mixture& mixture, const MixtureInput& input, const ExpertWorkspace& workspace) {
  const Router& router = mixture.router;
  const DeviceInfo& device = *workspace.device;
  const RoutingShape shape = routing_shape(device, input.tokens, router.experts, router.chosen);
  MixtureLaunches launches;
  launches.route_takes_norm =
      !input.is_tapped && can_norm_and_choose(device, mixture.logits->packed.shape(), input.tokens);
  launches.route = {.args = {.shape = shape,
                             .logits = {.bias = mixture.logits->bias.data()},
                             .softmax_of_all = router.weighting == ExpertWeighting::kSoftmaxOfAll,
                             .step_rows = input.step_rows,
                             .routing = workspace.routing,
                             .x = input.x,
                             .pitch = pitch_of(mixture.hidden_size)},
                    .router = &mixture.logits->packed};
  const std::optional<fused::Layout> layout =
      plan_fused_experts(device, shape, mixture.up->packed, mixture.down->packed);
  if (launches.route_takes_norm && layout) {
    fuse_gemms(mixture, workspace, *layout, launches);
  } else {
    group_gemms(mixture, workspace, input.is_tapped, launches);
  }
  return launches;
}

void launch_grouped(const GroupedGemm& gemm, Stream stream) {
  if constexpr (is_built(KernelSet::kHopper)) {
    if (gemm.fused) return launch_fused_experts<KernelSet::kHopper>(*gemm.fused, stream);
  }
  if (gemm.matrix != nullptr) launch_grouped(*gemm.matrix, gemm.problem, stream);
}

void launch_route(const RouteLaunch& route, Stream stream) {
  if (route.norm) {
    launch_norm_and_choose(*route.norm, *route.router, route.args, stream);
  } else {
    launch_choose(route.args, stream);
  }
  if (route.args.sorts) launch_sort(route.args, stream);
}

}  // namespace halfweight::gpu
