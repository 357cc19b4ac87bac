#pragma once

#include <memory>
#include <string>

#include "checkpoint/encodings/encodings.h"

namespace halfweight {

/// The tensor `name` as `torch.nn.utils.prune` leaves it: `name_orig`, times the zeros and ones of `name_mask`.
/// A weight that is masked out reads as +0.
std::unique_ptr<EncodedTensor> take_masked_tensor(Parts& parts, const std::string& name);

/// Of a masked head that is tied to the embedding, transformers saves only the mask. This lists the embedding's values
/// as that head's too.
void restore_tied_original(Parts& parts);

}  // namespace halfweight
