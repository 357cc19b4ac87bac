#include "backend/gpu/exec/micro_batches.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/portable.h"

namespace halfweight::gpu {
namespace {

/// Consecutive tokens of one request, and the row of the whole step at which they start.
struct Piece {
  Segment segment;
  int row = 0;

  /// Removes the first `count` tokens, and returns them.
  Piece take(int count) {
    Piece taken = *this;
    taken.segment.count = count;
    segment.position += count;
    segment.count -= count;
    row += count;
    return taken;
  }
};

/// Appends a piece of `whole` to one micro-batch, with its tokens and samples.
void append(const Step& whole, const Piece& piece, int batch, MicroBatches& batches) {
  Step& step = batches.steps[batch];
  const int end = piece.row + piece.segment.count;
  auto sample = std::ranges::lower_bound(whole.samples, piece.row, {}, &SampleRequest::row);
  for (; sample != whole.samples.end() && sample->row < end; ++sample) {
    batches.places[sample - whole.samples.begin()] = {.batch = batch, .index = static_cast<int>(step.samples.size())};
    step.samples.emplace_back(*sample).row += static_cast<int>(step.tokens.size()) - piece.row;
  }
  step.segments.push_back(piece.segment);
  step.tokens.insert(step.tokens.end(), whole.tokens.begin() + piece.row, whole.tokens.begin() + end);
}

}  // namespace

bool MicroBatches::fit(const BackendOptions& limits) const {
  return std::ranges::all_of(steps, [&](const Step& step) {
    return !step.segments.empty() && std::ssize(step.segments) <= limits.max_slots &&
           std::ssize(step.tokens) <= limits.max_tokens && std::ssize(step.samples) <= limits.max_samples;
  });
}

MicroBatches split_step(const Step& step) {
  std::vector<Piece> decoded;
  std::vector<Piece> prompts;
  int rows = 0;
  for (const Segment& segment : step.segments) {
    (segment.count == 1 ? decoded : prompts).push_back({.segment = segment, .row = rows});
    rows += segment.count;
  }

  MicroBatches batches{.places = std::vector<SamplePlace>(step.samples.size())};
  // Dealing the longest contexts first, in the order 0, 1, 1, 0, evens out their sums.
  std::ranges::stable_sort(decoded, std::greater{}, [](const Piece& piece) { return piece.segment.position; });
  for (int i = 0; i < std::ssize(decoded); ++i) append(step, decoded[i], (i + 1) / 2 % 2, batches);

  int room = ceil_div(rows, 2) - static_cast<int>(batches.steps[0].tokens.size());
  for (Piece& prompt : prompts) {
    // A piece of one token would count as decoding, so a prompt is never cut that close to an end.
    if (room >= 2 && prompt.segment.count - room >= 2) {
      append(step, prompt.take(std::exchange(room, 0)), 0, batches);
      batches.share_prompt = true;
    }
    const int batch = room >= 2 ? 0 : 1;
    append(step, prompt, batch, batches);
    room -= prompt.segment.count;
  }
  return batches;
}

}  // namespace halfweight::gpu
