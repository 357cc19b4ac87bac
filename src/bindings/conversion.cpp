// What the Python package needs to rewrite a checkpoint that only PyTorch can read.
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>

#include <filesystem>
#include <string>
#include <tuple>
#include <vector>

#include "bindings/bindings.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/safetensors_writer.h"
#include "halfweight/error.h"
#include "model/families/families.h"

namespace halfweight::bindings {
namespace {

/// A tensor's name, its safetensors type and its shape.
using Entry = std::tuple<std::string, std::string, std::vector<std::int64_t>>;
using Bytes = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void start_file(SafetensorsWriter* writer, const std::filesystem::path& path, const std::vector<Entry>& entries) {
  std::vector<TensorInfo> tensors;
  tensors.reserve(entries.size());
  for (const auto& [name, type_name, shape] : entries) {
    const std::optional<ElementType> type = find_element_type(type_name);
    if (!type) throw InvalidArgument(shown(type_name) + " is not a type of the safetensors format");
    tensors.push_back({.name = name, .type = *type, .shape = shape});
  }
  new (writer) SafetensorsWriter(path, tensors);
}

}  // namespace

void bind_conversion(nb::module_& module) {
  module.def("check_config", [](const std::filesystem::path& folder) { describe_decoder(read_config(folder)); });

  nb::class_<SafetensorsWriter>(module, "SafetensorsWriter")
      .def("__init__", &start_file)
      .def("write",
           [](SafetensorsWriter& writer, const std::string& name, const Bytes& bytes) {
             const nb::gil_scoped_release released;
             writer.write(name, std::as_bytes(std::span(bytes.data(), bytes.size())));
           })
      .def("finish", &SafetensorsWriter::finish, ReleaseGil());
}

}  // namespace halfweight::bindings
