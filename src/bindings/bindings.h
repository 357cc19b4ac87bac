// The parts of the module `halfweight._native`. python/halfweight/_native.pyi states its types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <string_view>

#include "halfweight/synthetic.h"

/// Python gives a model as a path or as a `SyntheticModel`.
template <>
struct nanobind::detail::type_caster<halfweight::ModelSource> {
  NB_TYPE_CASTER(halfweight::ModelSource, const_name("os.PathLike | SyntheticModel"))

  bool from_python(handle source, std::uint8_t flags, cleanup_list* cleanup) noexcept {
    using Either = std::variant<std::filesystem::path, halfweight::SyntheticModel>;
    make_caster<Either> either;
    if (!either.from_python(source, flags, cleanup)) return false;
    std::visit([this](const auto& model) { value = model; }, either.operator Either&());
    return true;
  }
};

/// Lets work that runs without the GIL report to a Python callback, and be cancelled by Ctrl-C when it does. The result
/// does not own the callback, so it is good for the length of one call.
template <>
struct nanobind::detail::type_caster<halfweight::Progress> {
  NB_TYPE_CASTER(halfweight::Progress, const_name("collections.abc.Callable"))

  bool from_python(handle callback, std::uint8_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value = [callback](std::string_view stage, std::int64_t done, std::int64_t total) {
      const gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) throw python_error();
      callback(stage, done, total);
    };
    return true;
  }
};

namespace halfweight::bindings {

namespace nb = nanobind;

using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

void bind_bench(nb::module_& module);
void bind_conversion(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_eval(nb::module_& module);
void bind_inspect(nb::module_& module);
void bind_pack(nb::module_& module);
void bind_packed_linear(nb::module_& module);
void bind_compress(nb::module_& module);

}  // namespace halfweight::bindings
