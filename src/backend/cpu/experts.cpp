#include "backend/cpu/experts.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/cpu/tasks.h"

namespace halfweight::cpu {

Experts::Experts(const Kernels& kernels, const Plan& plan, std::int64_t max_tokens)
    : kernels_(&kernels),
      sizes_(sizes_of(plan, max_tokens)),
      multiplier_(kernels, sizes_.slots, sizes_.inputs),
      outputs_(sizes_.slots * sizes_.outputs, Paging::kHuge),
      activations_(sizes_.slots * sizes_.inputs, Paging::kHuge) {}

Experts::Sizes Experts::sizes_of(const Plan& plan, std::int64_t max_tokens) {
  Sizes sizes;
  for (const auto& [attention, mlp] : plan.blocks) {
    if (!mlp.router) continue;
    sizes.slots = std::max(sizes.slots, max_tokens * mlp.router->chosen);
    for (const MatrixId id : {mlp.up, mlp.down}) {
      sizes.inputs = std::max<std::int64_t>(sizes.inputs, plan.matrices[id].columns);
      sizes.outputs = std::max<std::int64_t>(sizes.outputs, plan.matrices[id].expert_rows());
    }
  }
  return sizes;
}

std::int64_t Experts::scratch_bytes() const {
  // The multiplier has two buffers of inputs, and the activations are a third.
  return sizes_.slots * ((3 * sizes_.inputs) + sizes_.outputs) * std::int64_t{sizeof(float)};
}

void Experts::choose(const Router& router, const float* logits, std::span<Slot> slots) {
  // An insertion sort, which gives distinct experts even if logits are NaN.
  for (int expert = 0; expert < router.experts; ++expert) {
    int place = std::min(expert, router.chosen);
    for (; place > 0 && logits[expert] > logits[slots[place - 1].expert]; --place) {
      if (place < router.chosen) slots[place] = slots[place - 1];
    }
    if (place < router.chosen) slots[place].expert = expert;
  }

  const auto odds = [&, highest = logits[slots.front().expert]](int expert) {
    return std::exp(logits[expert] - highest);
  };
  float total = 0;
  switch (router.weighting) {
    case ExpertWeighting::kSoftmaxOfChosen:
      for (const Slot& slot : slots) total += odds(slot.expert);
      break;
    case ExpertWeighting::kSoftmaxOfAll:
      for (int expert = 0; expert < router.experts; ++expert) total += odds(expert);
  }
  for (Slot& slot : slots) slot.weight = odds(slot.expert) / total;
}

void Experts::route(const Router& router, const float* logits, std::int64_t tokens) {
  constexpr std::int64_t kTokensPerTask = 16;
  chosen_ = router.chosen;
  slots_.resize(tokens * chosen_);
  for_each_token(
      tokens,
      [&](std::int64_t t) {
        choose(router, logits + (t * router.experts), std::span(slots_).subspan(t * chosen_, chosen_));
      },
      kTokensPerTask);
  sort_slots(router.experts);
}

void Experts::sort_slots(int experts) {
  next_rows_.assign(experts, 0);
  for (const Slot& slot : slots_) ++next_rows_[slot.expert];
  runs_.clear();
  int first = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const int count = std::exchange(next_rows_[expert], first);
    if (count > 0) runs_.push_back({.expert = expert, .first = first, .count = count});
    first += count;
  }
  tokens_.resize(slots_.size());
  for (std::int64_t i = 0; Slot& slot : slots_) {
    slot.row = next_rows_[slot.expert]++;
    tokens_[slot.row] = static_cast<int>(i++ / chosen_);
  }
}

void Experts::multiply(const LoadedMatrix& matrix) {
  const std::size_t biases = matrix.bias.size() / matrix.views.size();
  groups_.clear();
  for (const Run& run : runs_) {
    groups_.push_back({.matrix = &matrix.views[run.expert],
                       .bias = std::span(matrix.bias).subspan(run.expert * biases, biases),
                       .first_token = run.first,
                       .tokens = run.count});
  }
  multiplier_.multiply(groups_, outputs_.data(), Write::kSet);
}

void Experts::run_up(const LoadedMatrix& up, Activation activation, const float* x, Tap* tap) {
  const std::int64_t columns = up.views.front().columns;
  const std::int64_t rows = up.views.front().rows;
  if (tap != nullptr) {
    for (const Run& run : runs_) {
      multiplier_.gather_input(x, std::span(tokens_).subspan(run.first, run.count), columns);
      tap->add(CpuTapInput{.values = multiplier_.input(), .tokens = run.count, .expert = run.expert});
    }
  }
  multiplier_.gather_input(x, tokens_, columns);
  multiply(up);
  width_ = rows / inputs_of(activation);
  for_each_token(std::ssize(slots_), [&](std::int64_t row) {
    kernels_->activate(activation, outputs_.data() + (row * rows), width_, activations_.data() + (row * width_));
  });
}

void Experts::observe_down(Tap& tap) {
  for (const Run& run : runs_) {
    multiplier_.set_input(activations_.data() + (run.first * width_), run.count, width_);
    tap.add(CpuTapInput{.values = multiplier_.input(), .tokens = run.count, .expert = run.expert});
  }
}

void Experts::run_down(const LoadedMatrix& down, float* out) {
  multiplier_.set_input(activations_.data(), std::ssize(slots_), width_);
  multiply(down);
  const std::int64_t rows = down.views.front().rows;
  for_each_token(std::ssize(slots_) / chosen_, [&](std::int64_t t) {
    float* sums = out + (t * rows);
    std::fill_n(sums, rows, 0.0F);
    for (const Slot& slot : std::span(slots_).subspan(t * chosen_, chosen_)) {
      const float* output = outputs_.data() + (slot.row * rows);
      const float weight = slot.weight;
      for (std::int64_t c = 0; c < rows; ++c) sums[c] += weight * output[c];
    }
  });
}

}  // namespace halfweight::cpu
