#include "checkpoint/sparse_tensor.h"

#include "base/text.h"
#include "checkpoint/bitmask.h"
#include "checkpoint/json.h"
#include "checkpoint/masked.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

// The names that end in `suffix`, without it.
std::vector<std::string> stems(const Parts& parts, std::string_view suffix) {
  std::vector<std::string> found;
  for (const auto& [name, part] : parts) {
    if (name.ends_with(suffix)) found.push_back(name.substr(0, name.size() - suffix.size()));
  }
  return found;
}

}  // namespace

std::vector<std::unique_ptr<SparseTensor>> take_sparse_tensors(Parts& parts) {
  std::vector<std::unique_ptr<SparseTensor>> tensors;
  for (const std::string& stem : stems(parts, ".compressed")) tensors.push_back(take_bitmask_tensor(parts, stem));
  restore_tied_original(parts);
  for (const std::string parameter : {"weight", "bias"}) {
    for (const std::string& stem : stems(parts, parameter + "_orig")) {
      tensors.push_back(take_masked_tensor(parts, stem + parameter));
    }
  }
  return tensors;
}

Part take_part(Parts& parts, const std::string& name, const std::string& companion) {
  auto node = parts.extract(name);
  if (!node)
    throw Error(text("the checkpoint has tensor ", shown(companion), " but not ", shown(name), kDownloadAgain));
  return std::move(node.mapped());
}

}  // namespace halfweight
