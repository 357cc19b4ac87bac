#include "backend/gpu/exec/experts.h"

#include <algorithm>

#include "backend/gpu/kernels/elementwise/elementwise.h"

namespace halfweight::gpu {
namespace {

/// The most that one GEMM fetches into L2 for the next. It is half of an H100's L2.
constexpr std::int64_t kMostPrefetchedBytes = 24 << 20;

RoutingShape routing_shape(const DeviceInfo& device, int tokens, int experts, int chosen) {
  return {tokens, experts, chosen, choose_chunk_rows(device, tokens, experts, chosen)};
}

/// A norm takes up to two trips to memory for this many terms, which is still quicker than collecting them first.
constexpr int kMostTerms = 20;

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

/// The partial sums of one token's GEMM have a band's rows for each split and for each band.
std::size_t single_token_floats(const DeviceInfo& device) {
  return std::size_t{2} * 4 * format::kTileRows * device.multiprocessors;
}

/// With one token, a GEMM takes only a few microseconds, of which collecting its splits' sums would be one. This has
/// each kernel that follows add them up instead, where their layout allows it. The activation's kernel also hides the
/// start of the second GEMM, which has no room on an SM beside the first.
void separate_splits(const DeviceInfo& device, GroupedGemm& up, GroupedGemm& down) {
  const int chosen = up.problem.shape.chosen;
  const StreamK first = single_token_schedule(device, *up.matrix, up.problem);
  if (first.splits > 0 && up.problem.expert_rows % first.band_rows == 0) {
    up.problem.separate_splits = most_band_splits(kSmallChunk);
    up.problem.terms = down.problem.terms;
    up.sums = {.data = up.problem.terms, .schedule = first, .pitch = chosen * up.problem.expert_rows};
  }
  const StreamK second = single_token_schedule(device, *down.matrix, down.problem);
  if (second.splits == 0) return;
  // Every band must have the same splits, which must not leave any block more items.
  const int splits = std::min(second.splits / second.bands(), kMostTerms / chosen);
  if (splits > 1 && ceil_div(second.items_per_band, splits) <= ceil_div(second.items, second.splits)) {
    down.problem.separate_splits = splits;
  }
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
  const auto allocate = [&]<typename T>(T*& to, const auto& count_for) {
    std::size_t count = 0;
    for (const MixtureShape& mixture : mixtures) {
      for (int tokens = 1; tokens <= max_tokens; ++tokens) {
        const RoutingShape shape = routing_shape(device, tokens, mixture.experts, mixture.chosen);
        count = std::max<std::size_t>(count, count_for(mixture, shape));
      }
    }
    to = reinterpret_cast<T*>(buffers_.emplace_back(count * sizeof(T)).data());
  };
  const auto area = [](std::size_t rows, int columns) { return rows * pitch_of(columns); };
  const auto choices = [](const MixtureShape&, const RoutingShape& shape) {
    return round_up(shape.choices(), kChoicesAtOnce);
  };
  Routing& routing = workspace_.routing;
  allocate(routing.experts, choices);
  allocate(routing.weights, choices);
  allocate(routing.rows, choices);
  allocate(routing.terms, choices);
  allocate(routing.first_rows, [](const MixtureShape& mixture, const RoutingShape&) { return mixture.experts + 1; });
  allocate(routing.chunks, [](const MixtureShape&, const RoutingShape& shape) { return shape.most_chunks(); });
  allocate(routing.chunk_count, [](const MixtureShape&, const RoutingShape&) { return 1; });
  allocate(workspace_.rows, [&](const MixtureShape& mixture, const RoutingShape& shape) {
    return area(shape.choices(), mixture.hidden_size);
  });
  allocate(workspace_.activations, [&](const MixtureShape& mixture, const RoutingShape& shape) {
    return area(shape.choices(), mixture.width);
  });
  allocate(workspace_.sums, [&](const MixtureShape& mixture, const RoutingShape& shape) {
    const int rows = can_write_terms(shape.chunk_rows) ? std::max(shape.choices(), kMostTerms) : shape.tokens;
    return std::max(area(rows, mixture.hidden_size), single_token_floats(device));
  });
  mailboxes_ = make_mailboxes(grouped_mailbox_floats(device));
  workspace_.mailboxes = mailboxes_.data();
  workspace_.device = &device;
}

MixtureLaunches lower_mixture(const Mixture& mixture, const MixtureInput& input, const ExpertWorkspace& workspace) {
  const Router& router = mixture.router;
  const RoutingShape shape = routing_shape(*workspace.device, input.tokens, router.experts, router.chosen);
  const int pitch = pitch_of(mixture.hidden_size);
  const bool gathers = input.tokens > 1 || input.is_tapped;
  const PackedMatrix& down = mixture.down->packed;
  const bool prefetches = !gathers && down.bytes() / router.experts * router.chosen <= kMostPrefetchedBytes;
  const bool writes_terms = can_write_terms(shape.chunk_rows);

  MixtureLaunches launches;
  launches.route_takes_norm =
      !input.is_tapped && can_norm_and_choose(*workspace.device, mixture.logits->packed.shape(), input.tokens);
  launches.route = {.args = {.shape = shape,
                             .logits = {.bias = mixture.logits->bias.data()},
                             .softmax_of_all = router.weighting == ExpertWeighting::kSoftmaxOfAll,
                             .step_rows = input.step_rows,
                             .routing = workspace.routing,
                             .x = input.x,
                             .pitch = pitch,
                             .gathered = gathers ? workspace.rows : nullptr},
                    .router = &mixture.logits->packed};
  launches.up = {
      &mixture.up->packed,
      {.shape = shape,
       .routing = workspace.routing,
       .expert_rows = 2 * pitch_of(down.columns),
       .x = gathers ? workspace.rows : input.x,
       .shares_x = !gathers,
       .epilogue = {.bias = mixture.up->bias.data(), .activation = mixture.activation, .out = workspace.activations},
       .mailboxes = workspace.mailboxes,
       .next = prefetches ? &down : nullptr}};
  launches.down = {&down,
                   {.shape = shape,
                    .routing = workspace.routing,
                    .expert_rows = pitch,
                    .x = workspace.activations,
                    .epilogue = {.bias = mixture.down->bias.data(), .out = writes_terms ? nullptr : workspace.rows},
                    .terms = workspace.sums,
                    .mailboxes = workspace.mailboxes,
                    .follows = true}};
  if (input.tokens == 1 && workspace.device->kernel_set == KernelSet::kHopper)
    separate_splits(*workspace.device, launches.up, launches.down);
  if (writes_terms) {
    const int terms = router.chosen * std::max(1, launches.down.problem.separate_splits);
    launches.result = terms_as_sums(workspace.sums, terms, input.tokens, pitch);
  } else {
    launches.combine = {shape, workspace.routing, workspace.rows, pitch, down.dtype, workspace.sums};
    launches.result = {.data = workspace.sums, .pitch = pitch};
  }
  return launches;
}

void launch_grouped(const GroupedGemm& gemm, Stream stream) {
  launch_grouped(*gemm.matrix, gemm.problem, stream);
  if (gemm.sums.schedule.splits == 0) return;
  const Epilogue& epilogue = gemm.problem.epilogue;
  launch_activation(gemm.sums, epilogue.activation, 1, gemm.matrix->dtype, epilogue.out, stream);
}

void launch_route(const RouteLaunch& route, Stream stream) {
  if (route.norm) {
    launch_norm_and_choose(*route.norm, *route.router, route.args, stream);
  } else {
    launch_choose(route.args, stream);
  }
  if (route.args.gathered != nullptr) launch_sort(route.args, stream);
}

}  // namespace halfweight::gpu
