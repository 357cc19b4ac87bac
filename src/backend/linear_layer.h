#pragma once

#include <cstdint>
#include <string_view>

#include "base/half.h"
#include "base/interface.h"
#include "base/portable.h"
#include "halfweight/packed_linear.h"

namespace halfweight {

/// One device's side of `PackedLinear`, which states the contracts and checks the arguments.
class LinearLayer : public Interface {
 public:
  static constexpr int pitch(int values) { return round_up<int>(values, PackedLinear::kAlignment / sizeof(Half)); }

  [[nodiscard]] virtual std::string_view layout() const = 0;
  [[nodiscard]] virtual std::int64_t bytes() const = 0;
  /// There is at least one token.
  virtual void multiply(const Half* x, std::int64_t tokens, Half* out, void* stream) const = 0;
  virtual void unpack(Half* out, void* stream) const = 0;
};

}  // namespace halfweight
