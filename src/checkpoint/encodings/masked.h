#pragma once

#include <memory>
#include <string>

#include "checkpoint/encodings/encodings.h"

namespace halfweight {

/// The tensor `name` as `torch.nn.utils.prune` leaves it: `name_orig`, times the zeros and ones of `name_mask`.
/// A weight that is masked out reads as +0.
std::unique_ptr<EncodedTensor> take_masked_tensor(Parts& parts, const std::string& name);

/// When a masked head is tied to the embedding, transformers saves its mask but not its `weight_orig`. This adds the
/// embedding to `parts` under that missing name.
void restore_tied_original(Parts& parts);

}  // namespace halfweight
