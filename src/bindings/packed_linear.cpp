// Arrays and streams arrive as addresses, so that nothing here needs PyTorch. `halfweight.torch` vouches for them.
#include "halfweight/packed_linear.h"

#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "backend/quantized_linear.h"
#include "bindings/bindings.h"
#include "checkpoint/checkpoint.h"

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

PackedLinear load_quantized_layer(const Checkpoint& checkpoint, const std::string& name, const std::vector<float>& bias,
                                  Device device, int gpu, DType dtype, Address stream) {
  const PlannedMatrix matrix = plan_quantized_linear(checkpoint, name).value_or(PlannedMatrix{});
  return load_packed_linear({.device = device, .dtype = dtype, .matrix = matrix, .bias = bias, .gpu = gpu}, checkpoint,
                            pointer(stream));
}

/// One of a checkpoint's tensors, however it is encoded.
struct ListedTensor {
  std::string name;
  std::string_view type;
  std::vector<std::int64_t> shape;
  bool is_quantized = false;
  /// Whether a packed layer can keep its levels.
  bool is_packable = false;
  /// See `Checkpoint::is_transposed_when_plain`.
  bool is_transposed = false;
};

std::vector<ListedTensor> list_tensors(const Checkpoint& checkpoint) {
  std::vector<ListedTensor> listed;
  for (const TensorInfo* tensor : checkpoint.tensors()) {
    listed.push_back({.name = tensor->name,
                      .type = tensor->type.name,
                      .shape = tensor->shape,
                      .is_quantized = tensor->quantization.has_value(),
                      .is_packable = plan_quantized_linear(checkpoint, tensor->name).has_value(),
                      .is_transposed = checkpoint.is_transposed_when_plain(tensor->name)});
  }
  return listed;
}

void bind_checkpoint(nb::module_& module) {
  nb::class_<ListedTensor>(module, "StoredTensor")
      .def_ro("name", &ListedTensor::name)
      .def_ro("type", &ListedTensor::type)
      .def_ro("shape", &ListedTensor::shape)
      .def_ro("is_quantized", &ListedTensor::is_quantized)
      .def_ro("is_packable", &ListedTensor::is_packable)
      .def_ro("is_transposed", &ListedTensor::is_transposed);

  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("__init__",
           [](Checkpoint* checkpoint, const std::filesystem::path& folder) {
             const nb::gil_scoped_release released;
             read_config(folder);
             new (checkpoint) Checkpoint(folder);
           })
      .def_prop_ro_static(
          "quantization_keys",
          [](nb::handle) { return std::vector<std::string>(kCompressionKeys.begin(), kCompressionKeys.end()); })
      .def("tensors", &list_tensors)
      .def(
          "read",
          [](const Checkpoint& checkpoint, const std::string& name, Address out) {
            const auto bytes = static_cast<std::size_t>(checkpoint.info(name).bytes());
            checkpoint.read_stored(name, 0, {static_cast<std::byte*>(pointer(out)), bytes});
          },
          ReleaseGil())
      .def("load_layer", &load_quantized_layer, ReleaseGil());
}

}  // namespace

void bind_packed_linear(nb::module_& module) {
  bind_checkpoint(module);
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
