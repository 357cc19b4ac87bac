#pragma once

#include <string_view>

#include "base/text.h"
#include "halfweight/error.h"
#include "halfweight/options.h"

namespace halfweight {

/// As `--values` spells it.
constexpr std::string_view name_of(Values values) {
  switch (values) {
    case Values::kInt8:
      return "int8";
    case Values::kInt4:
      return "int4";
    case Values::kFp8:
      return "fp8";
    case Values::kExact:
      break;
  }
  return "exact";
}

/// The options that decide how a matrix is held, in a combination that exists.
class Storage {
 public:
  // NOLINTNEXTLINE(*-explicit-constructor): a format alone stands for exact values.
  constexpr Storage(Format format = Format::kAuto) : format_(format) {}

  Storage(Format format, Values values) : format_(format), values_(values) {
    const bool dense_only = values == Values::kInt4 || values == Values::kFp8;
    const bool lacks =
        format == Format::kBitmap ? dense_only : format == Format::kThreeLayer && values != Values::kExact;
    if (lacks) {
      throw InvalidArgument(text("the ", format == Format::kBitmap ? "bitmap" : "three-layer", " format has no ",
                                 name_of(values), " values; use --format auto, or --values exact"));
    }
  }

  [[nodiscard]] Format format() const { return format_; }
  [[nodiscard]] Values values() const { return values_; }
  bool operator==(const Storage&) const = default;

 private:
  Format format_;
  Values values_ = Values::kExact;
};

inline Storage storage_of(const EngineOptions& options) { return {options.format, options.values}; }

}  // namespace halfweight
