#include "halfweight/inspect.h"

#include "bindings/bindings.h"

namespace halfweight::bindings {
namespace {

template <auto Count>
double share_of(const LayerCounts& counts) {
  return counts.share(counts.*Count);
}

}  // namespace

void bind_inspect(nb::module_& module) {
  nb::class_<LayerCounts>(module, "LayerShares")
      .def_prop_ro("in_place", &share_of<&LayerCounts::in_place>)
      .def_prop_ro("slot_filled", &share_of<&LayerCounts::slot_filled>)
      .def_prop_ro("residual", &share_of<&LayerCounts::residual>)
      .def_prop_ro("dummies", &share_of<&LayerCounts::dummies>);

  nb::class_<WeightSummary>(module, "WeightSummary")
      .def_ro("weights", &WeightSummary::weights)
      .def_ro("nonzeros", &WeightSummary::nonzeros)
      .def_ro("residuals", &WeightSummary::residuals)
      .def_ro("bytes", &WeightSummary::bytes)
      .def_ro("three_layer", &WeightSummary::three_layer)
      .def_prop_ro("sparsity", &WeightSummary::sparsity)
      .def_prop_ro("bits_per_weight", &WeightSummary::bits_per_weight)
      .def_prop_ro("residual_share", &WeightSummary::residual_share);

  nb::class_<MatrixReport>(module, "MatrixReport")
      .def_ro("name", &MatrixReport::name)
      .def_ro("rows", &MatrixReport::rows)
      .def_ro("columns", &MatrixReport::columns)
      .def_ro("format", &MatrixReport::format)
      .def_ro("summary", &MatrixReport::summary);

  nb::class_<ModelReport>(module, "ModelReport")
      .def_ro("family", &ModelReport::family)
      .def_ro("dtype", &ModelReport::dtype)
      .def_ro("layers", &ModelReport::layers)
      .def_ro("max_model_len", &ModelReport::max_model_len)
      .def_ro("matrices", &ModelReport::matrices)
      .def_ro("blocks", &ModelReport::blocks)
      .def_ro("total", &ModelReport::total)
      .def_ro("dense_bytes", &ModelReport::dense_bytes)
      .def_ro("cpu_bytes", &ModelReport::cpu_bytes)
      .def_ro("kv_bytes_per_token", &ModelReport::kv_bytes_per_token)
      .def_ro("kv_cache_bytes", &ModelReport::kv_cache_bytes)
      .def_ro("notices", &ModelReport::notices);

  module.def("inspect", &inspect, ReleaseGil());
}

}  // namespace halfweight::bindings
