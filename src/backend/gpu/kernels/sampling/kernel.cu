// One kernel takes all of a step's samples, with a `SampleThreads` for each. Thread t of those takes the tokens t,
// t + kThreads, ... in every pass over the row, which stays in L2:
//
//   every sample        1 pass    the peak, and whether all logits are finite; a greedy draw ends here
//   mask, history       1         the peak after them
//   top-k               3         a radix select on depth
//   a random draw       1         the Gumbel race
//   top-p               1         the mass above the winner; if that is too much, the race and this pass again
//   log-probabilities   1         the sum and the rank; then, for each alternative, one thread's tokens again
//
// Every branch around a barrier depends on the sample and on reduced values alone, so a sample's threads never diverge
// there. The build compiles this for Hopper and for the portable kernel set.
#include "backend/gpu/kernels/sampling/device_sampler.h"
#include "backend/gpu/kernels/sampling/sample_threads.cuh"

namespace halfweight::gpu {
namespace {

using sampling::cast_bits;
using sampling::Scale;
using sampling::Standing;
using sampling::standing;
using sampling::Tally;
using sampling::token_of;
using sampling::value_of;

/// Above the standing of every finite value.
constexpr Standing kNotFinite = ~Standing{0};
/// Loads that a thread has in flight. The first pass is short and bound by their latency; the others are unrolled less.
constexpr int kDeepUnroll = 16;
constexpr int kUnroll = 8;

struct Larger {
  __device__ Standing operator()(Standing a, Standing b) const { return a > b ? a : b; }
};

/// The first `size` logits of a row. With a `mask` or `tallies`, they are seen as the sample's draw sees them.
struct Row {
  const float* logits;
  int size;
  const std::uint32_t* mask = nullptr;
  const Tally* tallies = nullptr;
  const float* biases = nullptr;
  const SampleRequest* sample = nullptr;

  __device__ float at(Token token) const { return adjusted(token, allowed(token), tally(token)); }

  /// Calls `visit(token, logit)` for this thread's tokens, by rising id.
  template <int Unroll = kUnroll, typename Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 1
    for (Token first = SampleThreads::thread(); first < size; first += Unroll * SampleThreads::kThreads) {
      float values[Unroll];
      Tally past[Unroll];
#pragma unroll
      for (int i = 0; i < Unroll; ++i) {
        const Token token = first + (i * SampleThreads::kThreads);
        values[i] = token < size ? allowed(token) : 0;
        past[i] = token < size ? tally(token) : 0;
      }
#pragma unroll
      for (int i = 0; i < Unroll; ++i) {
        const Token token = first + (i * SampleThreads::kThreads);
        if (token >= size) continue;
        visit(token, adjusted(token, values[i], past[i]));
      }
    }
  }

  __device__ float allowed(Token token) const {
    const float logit = logits[token];
    return mask == nullptr || sampling::allows(mask, token) ? logit : sampling::kBanned;
  }
  __device__ Tally tally(Token token) const { return tallies == nullptr ? 0 : tallies[token]; }
  __device__ float adjusted(Token token, float logit, Tally past) const {
    return past == 0 ? logit : sampling::adjusted(logit, past, biases + token, *sample);
  }
};

/// The largest of the logits offered, and the first token to have it.
struct Peak {
  float logit = -INFINITY;
  Token token = 0;

  __device__ void offer(Token candidate, float value) {
    if (value > logit) *this = {.logit = value, .token = candidate};
  }
};

/// The standing of the largest of the first `candidates` logits, or `kNotFinite` if any in the row is not finite.
__device__ Standing survey(SampleThreads& threads, const Row& row, int candidates) {
  Peak peak;
  float zero = 0;  // Turns NaN with the first logit that is NaN or infinite.
  row.for_each<kDeepUnroll>([&](Token token, float logit) {
    zero = fmaf(logit, 0, zero);
    if (token < candidates) peak.offer(token, logit);
  });
  return threads.reduce(zero == 0 ? standing(peak.logit, peak.token) : kNotFinite, Larger{});
}

__device__ Standing peak_of(SampleThreads& threads, const Row& row) {
  Peak peak;
  row.for_each([&](Token token, float logit) { peak.offer(token, logit); });
  return threads.reduce(standing(peak.logit, peak.token), Larger{});
}

/// The depth of the last token that top-k keeps.
__device__ int last_depth(SampleThreads& threads, const Row& row, const Scale& scale, const sampling::TopK& cut) {
  using sampling::kDigitBits;
  constexpr int kFirstShift = sampling::kDepthBits - kDigitBits;
  int prefix = 0;
  std::uint32_t quota = 0;
#pragma unroll 1
  for (int shift = kFirstShift; shift >= 0; shift -= kDigitBits) {
    const SampleThreads::Selection selection = threads.select(
        [&](auto add) {
          row.for_each([&](Token /*token*/, float logit) {
            const int digits = scale.depth(logit) >> shift;
            if ((digits >> kDigitBits) == prefix && scale.keeps(logit)) add(digits & (sampling::kDigitValues - 1));
          });
        },
        [&](std::uint32_t total) {
          return shift == kFirstShift ? static_cast<std::uint32_t>(cut.quota(total)) : quota;
        });
    prefix = (prefix << kDigitBits) | selection.digit;
    quota = selection.quota;
  }
  return prefix;
}

/// The kept tokens' mass: of all, and of those above a depth.
struct Masses {
  std::uint64_t all = 0;
  std::uint64_t above = 0;
};

__device__ Masses weigh(SampleThreads& threads, const Row& row, const Scale& scale, int depth) {
  Masses masses;
  row.for_each([&](Token /*token*/, float logit) {
    const std::uint32_t mass = scale.keeps(logit) ? sampling::TopP::weight(scale, logit) : 0;
    masses.all += mass;
    masses.above += scale.depth(logit) < depth ? mass : 0;
  });
  const auto sum = [](std::uint64_t a, std::uint64_t b) { return a + b; };
  masses.all = threads.reduce(masses.all, sum);
  masses.above = threads.reduce(masses.above, sum);
  return masses;
}

/// Draws a token. `peak` is that of the unadjusted row. A barrier follows the last read of any tallies.
__device__ Token draw(SampleThreads& threads, const Row& row, Standing peak, const SampleRequest& sample) {
  if (row.mask != nullptr || row.tallies != nullptr) peak = peak_of(threads, row);
  if (sampling::is_greedy(sample)) return token_of(peak);

  Scale scale(sample, value_of(peak));
  if (sample.top_k > 0) scale.cut_below(last_depth(threads, row, scale, sampling::TopK{sample.top_k}));
  // A winner that top-p keeps would also have won among only the tokens that it keeps. Another takes with it all that
  // lie as deep, so there are about 1 + log(1 / p) races.
  std::uint64_t quota = 0;
  while (true) {
    sampling::Race race(sample, token_of(peak));
    row.for_each([&](Token token, float logit) { race.enter(scale, token, logit); });
    const Token winner = token_of(threads.reduce(race.leader(), Larger{}));
    if (sample.top_p >= 1) return winner;
    const int depth = scale.depth(row.at(winner));
    const Masses masses = weigh(threads, row, scale, depth);
    if (quota == 0) quota = sampling::TopP{sample.top_p}.quota(masses.all);
    if (masses.above < quota) return winner;
    scale.cut_below(depth - 1);
  }
}

/// The best standing below `bound` among this thread's tokens, or 0.
__device__ Standing best_below(const Row& row, Standing bound) {
  Standing best = 0;
  row.for_each([&](Token token, float logit) {
    const Standing own = standing(logit, token);
    if (own < bound && own > best) best = own;
  });
  return best;
}

/// Writes the log-probability and rank of `chosen`, and `top` alternatives. `peak` is the row's.
__device__ void score(SampleThreads& threads, const Row& row, Standing peak, Token chosen, int top, DeviceResult& out) {
  struct Sums {
    float weight;
    int ahead;
  };
  const float largest = value_of(peak);
  const Standing mark = standing(row.logits[chosen], chosen);
  Sums sums{};
  Standing best = 0;
  row.for_each([&](Token token, float logit) {
    const Standing own = standing(logit, token);
    sums.weight += __expf(logit - largest);
    sums.ahead += own > mark ? 1 : 0;
    best = Larger{}(best, own);
  });
  sums = cast_bits<Sums>(threads.reduce(cast_bits<std::uint64_t>(sums), [](std::uint64_t a, std::uint64_t b) {
    const auto x = cast_bits<Sums>(a);
    const auto y = cast_bits<Sums>(b);
    return cast_bits<std::uint64_t>(Sums{.weight = x.weight + y.weight, .ahead = x.ahead + y.ahead});
  }));
  const float log_sum = logf(sums.weight);

  // Thread i holds alternative i until the end, so that no barrier waits for a write to host memory.
  Standing held = 0;
#pragma unroll 1
  for (int i = 0; i < top; ++i) {
    const Standing next = i == 0 ? peak : threads.reduce(best, Larger{});
    if (SampleThreads::thread() == i) held = next;
    if (best == next && i + 1 < top) best = best_below(row, next);
  }
  if (SampleThreads::thread() < top) {
    out.top[SampleThreads::thread()] = {.token = token_of(held), .logprob = value_of(held) - largest - log_sum};
  }
  if (SampleThreads::thread() == 0) {
    out.logprob = value_of(mark) - largest - log_sum;
    out.rank = sums.ahead + 1;
  }
}

__global__ void __launch_bounds__(SampleThreads::kBlockThreads, SampleThreads::kBlocksPerSm)
    sample_rows(const SampleArguments arguments) {
  extern __shared__ SampleThreads::Shared memory[];
  const unsigned index = blockIdx.x / SampleThreads::kBlocks;
  const SampleRequest sample = arguments.samples[index];
  SampleThreads threads(memory[0]);
  await_inputs();
  release_next_kernel();  // Not sooner: the next step reads the cache before it awaits anything.
  if (sample.slot < 0) return;

  const bool draws = sample.target == kDraw;
  const Row row{.logits = arguments.logits + (index * arguments.logits_stride), .size = arguments.vocab_size};
  const int candidates = draws ? arguments.token_count : row.size;
  const Standing peak = survey(threads, row, candidates);
  const bool finite = peak != kNotFinite;

  Token token = sample.target;
  if (draws) {
    const std::size_t history = static_cast<std::size_t>(sample.slot) * arguments.vocab_size;
    Tally* tallies = sampling::uses_history(sample) ? arguments.tallies + history : nullptr;
    const Row drawable{.logits = row.logits,
                       .size = candidates,
                       .mask = sample.mask == kNoMask ? nullptr : arguments.masks + sample.mask,
                       .tallies = tallies,
                       .biases = arguments.biases + history,
                       .sample = &sample};
    token = finite ? draw(threads, drawable, peak, sample) : 0;
    if (SampleThreads::thread() == 0 && !sample.tentative) {
      arguments.last_drawn[sample.slot] = token;
      if (tallies != nullptr) tallies[token] = sampling::counted(tallies[token]);
    }
  }

  DeviceResult& out = arguments.out[index];
  if (finite && sample.top != kNoLogprobs) {
    const int top = sample.top <= kMaxDeviceTop ? sample.top : 0;
    score(threads, row, candidates == row.size ? peak : peak_of(threads, row), token, top, out);
  }
  if (SampleThreads::thread() == 0) {
    out.token = token;
    out.finite = finite ? 1 : 0;
  }
}

}  // namespace

template <>
void launch_sample<kKernelSet>(const SampleArguments& args, int count, Stream stream) {
  launch<sample_rows>({.blocks = dim3(count * SampleThreads::kBlocks),
                       .threads = SampleThreads::kBlockThreads,
                       .shared_bytes = sizeof(SampleThreads::Shared),
                       .cluster = SampleThreads::kBlocks},
                      stream, args);
}

}  // namespace halfweight::gpu
