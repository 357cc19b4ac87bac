// The sparse formats of the compressed-tensors library. A matrix of R x C is stored as:
//
//                 sparse-bitmask                    sparse-24-bitmask
//   .shape        I64 [2]                           I64 [2, 1]
//   .compressed   the kept values, row by row       the same, as [R, C / 2]
//   .bitmask      U8 [R, ceil(C / 8)], a set bit for each kept value, lowest bit first
//   .row_offsets  I64 [R], where each row starts    absent
//
// The stem of these names is the module's from release 0.9 on, and the parameter's before. Early releases also store
// vectors this way, as one row with no R in any shape.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/encodings/encodings.h"

namespace halfweight {

inline constexpr const char* kBitmaskFormat = "sparse-bitmask";
inline constexpr const char* kBitmask24Format = "sparse-24-bitmask";

/// Takes the parts whose names begin with `stem` out of `parts`, and returns their tensor, in either format.
std::unique_ptr<EncodedTensor> take_bitmask_tensor(Parts& parts, const std::string& stem);

/// The format that a `sparsity_config` names, or "dense".
std::string sparsity_format(const JsonObject& sparsity);
/// Refuses a `sparsity_config` whose format has no reader.
void check_sparsity_format(const JsonObject& sparsity);

/// Describes the `sparse-bitmask` parts of `matrix` with `kept` values kept, in the order of the table above.
std::vector<TensorInfo> bitmask_parts(const TensorInfo& matrix, std::int64_t kept);

}  // namespace halfweight
