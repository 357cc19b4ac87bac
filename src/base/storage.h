#pragma once

#include "halfweight/error.h"
#include "halfweight/options.h"

namespace halfweight {

/// The options that decide how a matrix is held, in a combination that exists.
class Storage {
 public:
  // NOLINTNEXTLINE(*-explicit-constructor): a format alone stands for exact values.
  constexpr Storage(Format format = Format::kAuto) : format_(format) {}

  Storage(Format format, Values values) : format_(format), values_(values) {
    if (values == Values::kInt8 && format == Format::kThreeLayer) {
      throw InvalidArgument("the three-layer format has no int8 values; use --format auto, or --values exact");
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
