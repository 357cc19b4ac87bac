#include "checkpoint/encodings/masked.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

constexpr std::string_view kRemovePruning =
    "; call torch.nn.utils.prune.remove on each pruned layer before saving the model";

// The bit pattern of the number 1 in `type`. Returns 0 for a type that a mask cannot have.
std::uint32_t one_in(ElementType type) {
  if (type == kStoredBFloat16) return 0x3F80;
  if (type == kStoredFloat16) return 0x3C00;
  if (type == kStoredFloat32) return 0x3F800000;
  return type.name == "BOOL" || type.name == "U8" ? 1 : 0;
}

// Returns whether every flag is 0 or `one`. The loop has no branch, so it vectorizes.
template <typename Value, typename Flag>
bool apply_mask(const std::byte* values, const std::byte* mask, Flag one, std::span<std::byte> out) {
  Flag stray = 0;
  for (std::size_t i = 0; i < out.size() / sizeof(Value); ++i) {
    Value value = 0;
    Flag flag = 0;
    std::memcpy(&value, values + (i * sizeof(Value)), sizeof(Value));
    std::memcpy(&flag, mask + (i * sizeof(Flag)), sizeof(Flag));
    stray |= flag == one ? Flag{0} : flag;
    value = flag == one ? value : Value{0};
    std::memcpy(out.data() + (i * sizeof(Value)), &value, sizeof(Value));
  }
  return stray == 0;
}

class MaskedTensor final : public EncodedTensor {
 public:
  MaskedTensor(const std::string& name, Part values, Part mask)
      : EncodedTensor({name, values.info.type, values.info.shape}, values.file),
        values_(std::move(values)),
        mask_(std::move(mask)) {}

  void expand(std::int64_t first_row, std::span<std::byte> out) const override {
    const std::int64_t first = first_row * columns();
    if (!(info().type.bytes == 2 ? read<std::uint16_t>(first, out) : read<std::uint32_t>(first, out))) {
      throw Error(text("tensor ", shown(mask_.info.name), " holds a value other than 0 and 1", kRemovePruning));
    }
  }

 private:
  template <typename Value>
  [[nodiscard]] bool read(std::int64_t first, std::span<std::byte> out) const {
    const auto count = static_cast<std::int64_t>(out.size() / sizeof(Value));
    const std::vector<std::byte> values = values_.elements(first, count);
    const std::vector<std::byte> mask = mask_.elements(first, count);
    const std::uint32_t one = one_in(mask_.info.type);
    if (mask_.info.type.bytes == 1) return apply_mask<Value, std::uint8_t>(values.data(), mask.data(), one, out);
    if (mask_.info.type.bytes == 2) return apply_mask<Value, std::uint16_t>(values.data(), mask.data(), one, out);
    return apply_mask<Value, std::uint32_t>(values.data(), mask.data(), one, out);
  }

  Part values_;
  Part mask_;
};

}  // namespace

std::unique_ptr<EncodedTensor> take_masked_tensor(Parts& parts, const std::string& name) {
  Part values = take_part(parts, name + "_orig", name + "_mask");
  Part mask = take_part(parts, name + "_mask", name + "_orig");
  values.info.require_float();
  if (values.info.shape.empty() || values.info.elements() == 0) {
    throw Error(text("tensor ", shown(values.info.name), " has shape ", shape_text(values.info.shape),
                     ", which no weight has", kDownloadAgain));
  }
  if (mask.info.shape != values.info.shape) {
    throw Error(text("tensor ", shown(mask.info.name), " has shape ", shape_text(mask.info.shape),
                     ", but its weights have ", shape_text(values.info.shape), kDownloadAgain));
  }
  if (one_in(mask.info.type) == 0) {
    throw Error(text("tensor ", shown(mask.info.name), " is a mask of type ", mask.info.type.name, kRemovePruning));
  }
  return std::make_unique<MaskedTensor>(name, std::move(values), std::move(mask));
}

void restore_tied_original(Parts& parts) {
  if (!parts.contains("lm_head.weight_mask")) return;
  const auto embedding = std::ranges::find_if(parts, [](const auto& part) {
    return part.first.ends_with("embed_tokens.weight") || part.first.ends_with("embed_tokens.weight_orig");
  });
  if (embedding != parts.end()) parts.try_emplace("lm_head.weight_orig", embedding->second);
}

}  // namespace halfweight
