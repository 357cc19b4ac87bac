// Arrays and streams arrive as addresses, so that nothing here needs PyTorch. `halfweight.torch` vouches for them.
#include "halfweight/packed_linear.h"

#include <bit>
#include <cstdint>
#include <vector>

#include "bindings/bindings.h"

namespace halfweight::bindings {
namespace {

using Address = std::uintptr_t;

void* pointer(Address address) { return std::bit_cast<void*>(address); }

void pack_layer(PackedLinear* layer, Address weights, int rows, int columns, const std::vector<float>& bias,
                Device device, int gpu, DType dtype, Format format, Values values, Address stream) {
  const nb::gil_scoped_release released;
  new (layer) PackedLinear({.device = device,
                            .dtype = dtype,
                            .rows = rows,
                            .columns = columns,
                            .weights = pointer(weights),
                            .bias = bias,
                            .gpu = gpu},
                           format, values, pointer(stream));
}

}  // namespace

void bind_packed_linear(nb::module_& module) {
  nb::class_<PackedLinear>(module, "PackedLinear")
      .def("__init__", &pack_layer)
      .def_ro_static("alignment", &PackedLinear::kAlignment)
      .def_ro_static("max_features", &PackedLinear::kMaxFeatures)
      .def_static("pitch", &PackedLinear::pitch)
      .def_prop_ro("layout", &PackedLinear::layout)
      .def_prop_ro("bytes", &PackedLinear::bytes)
      .def(
          "multiply",
          [](const PackedLinear& layer, Address x, std::int64_t tokens, Address out, Address stream) {
            layer.multiply(pointer(x), tokens, pointer(out), pointer(stream));
          },
          ReleaseGil())
      .def(
          "unpack",
          [](const PackedLinear& layer, Address out, Address stream) { layer.unpack(pointer(out), pointer(stream)); },
          ReleaseGil());
}

}  // namespace halfweight::bindings
