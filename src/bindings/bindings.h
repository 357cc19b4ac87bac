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

#include "halfweight/options.h"

namespace halfweight::bindings {

namespace nb = nanobind;

using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

/// Lets work that runs without the GIL report to `callback`, and be cancelled by Ctrl-C when it does. The result does
/// not own the callback, so it is good for the length of one call.
inline Progress reporting_to(nb::handle callback) {
  return [callback](std::string_view stage, std::int64_t done, std::int64_t total) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    callback(stage, done, total);
  };
}

void bind_bench(nb::module_& module);
void bind_conversion(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_eval(nb::module_& module);
void bind_inspect(nb::module_& module);
void bind_pack(nb::module_& module);
void bind_packed_linear(nb::module_& module);
void bind_prune(nb::module_& module);

}  // namespace halfweight::bindings
