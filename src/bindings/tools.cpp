#include <filesystem>
#include <vector>

#include "bindings/bindings.h"
#include "halfweight/bench.h"
#include "halfweight/inspect.h"
#include "halfweight/prune.h"
#include "model/synthetic.h"

namespace halfweight::bindings {
namespace {

void bind_prune(nb::module_& module) {
  nb::enum_<PruneMethod>(module, "PruneMethod")
      .value("auto", PruneMethod::kAuto)
      .value("wanda", PruneMethod::kWanda)
      .value("magnitude", PruneMethod::kMagnitude)
      .value("ria", PruneMethod::kRia)
      .value("sparsegpt", PruneMethod::kSparseGpt);

  nb::class_<Pattern>(module, "Pattern")
      .def(nb::init<>())
      .def_rw("kept", &Pattern::kept)
      .def_rw("group", &Pattern::group);

  nb::class_<PruneOptions>(module, "PruneOptions")
      .def(nb::init<>())
      .def_rw("method", &PruneOptions::method)
      .def_rw("sparsity", &PruneOptions::sparsity)
      .def_rw("pattern", &PruneOptions::pattern)
      .def_rw("device", &PruneOptions::device)
      .def_rw("dtype", &PruneOptions::dtype)
      .def_rw("tokenizer", &PruneOptions::tokenizer)
      .def_rw("calibration", &PruneOptions::calibration)
      .def_rw("held_out", &PruneOptions::held_out)
      .def_rw("samples", &PruneOptions::samples)
      .def_rw("window", &PruneOptions::window)
      .def_rw("seed", &PruneOptions::seed)
      .def_rw("token_count", &PruneOptions::token_count)
      .def_rw("prompt_start", &PruneOptions::prompt_start);

  nb::class_<PruneReport>(module, "PruneReport")
      .def_ro("method", &PruneReport::method)
      .def_ro("device", &PruneReport::device)
      .def_ro("matrices", &PruneReport::matrices)
      .def_ro("weights", &PruneReport::weights)
      .def_ro("zeros", &PruneReport::zeros)
      .def_ro("calibration_windows", &PruneReport::calibration_windows)
      .def_ro("calibration_tokens", &PruneReport::calibration_tokens)
      .def_ro("bytes", &PruneReport::bytes)
      .def_ro("seconds", &PruneReport::seconds)
      .def_ro("notices", &PruneReport::notices);

  nb::class_<HeldOutSize>(module, "HeldOutSize")
      .def_ro("samples", &HeldOutSize::samples)
      .def_ro("window", &HeldOutSize::window);

  nb::class_<CalibrationSize>(module, "CalibrationSize")
      .def_ro("samples", &CalibrationSize::samples)
      .def_ro("window", &CalibrationSize::window)
      .def_ro("least_window", &CalibrationSize::least_window)
      .def_ro("held_out", &CalibrationSize::held_out);

  module.def("text_calibration_size", &text_calibration_size, ReleaseGil());
  module.def(
      "prune",
      [](const std::filesystem::path& model, const std::filesystem::path& output, const PruneOptions& options,
         nb::handle progress) { return prune(model, output, options, reporting_to(progress)); },
      ReleaseGil());
}

template <auto Count>
double share_of(const LayerCounts& counts) {
  return counts.share(counts.*Count);
}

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
      .def_ro("notices", &ModelReport::notices);

  module.def(
      "inspect",
      [](const ModelSource& source, const EngineOptions& options, nb::handle progress) {
        return inspect(source, options, reporting_to(progress));
      },
      ReleaseGil());
}

void bind_bench_decode(nb::module_& module) {
  nb::class_<DecodeWorkload>(module, "DecodeWorkload")
      .def(nb::init<>())
      .def_rw("batches", &DecodeWorkload::batches)
      .def_rw("prompt_tokens", &DecodeWorkload::prompt_tokens)
      .def_rw("new_tokens", &DecodeWorkload::new_tokens)
      .def_rw("top_p", &DecodeWorkload::top_p)
      .def_rw("logprobs", &DecodeWorkload::logprobs)
      .def_rw("profile", &DecodeWorkload::profile);

  nb::class_<DecodeReport::PhaseTime>(module, "PhaseTime")
      .def_ro("name", &DecodeReport::PhaseTime::name)
      .def_ro("microseconds", &DecodeReport::PhaseTime::microseconds)
      .def_ro("floor_microseconds", &DecodeReport::PhaseTime::floor_microseconds)
      .def_ro("layer_microseconds", &DecodeReport::PhaseTime::layer_microseconds)
      .def_ro("layer_floor_microseconds", &DecodeReport::PhaseTime::layer_floor_microseconds);

  nb::class_<DecodeReport::Batch>(module, "DecodeBatch")
      .def_ro("batch", &DecodeReport::Batch::batch)
      .def_ro("steps", &DecodeReport::Batch::steps)
      .def_ro("step_microseconds", &DecodeReport::Batch::step_microseconds)
      .def_ro("tokens_per_second", &DecodeReport::Batch::tokens_per_second)
      .def_ro("floor_tokens_per_second", &DecodeReport::Batch::floor_tokens_per_second)
      .def_ro("baseline_tokens_per_second", &DecodeReport::Batch::baseline_tokens_per_second)
      .def_ro("first_token_seconds", &DecodeReport::Batch::first_token_seconds)
      .def_ro("sampled_step_microseconds", &DecodeReport::Batch::sampled_step_microseconds)
      .def_ro("phases", &DecodeReport::Batch::phases);

  nb::class_<DecodeReport>(module, "DecodeReport")
      .def_ro("engine", &DecodeReport::engine)
      .def_ro("stats", &DecodeReport::stats)
      .def_ro("load_seconds", &DecodeReport::load_seconds)
      .def_ro("peak_gpu_bytes", &DecodeReport::peak_gpu_bytes)
      .def_ro("bytes_per_second", &DecodeReport::bytes_per_second)
      .def_ro("baseline", &DecodeReport::baseline)
      .def_ro("batches", &DecodeReport::batches);

  nb::class_<DecodeBench>(module, "DecodeBench")
      .def(nb::init<const ModelSource&, const EngineOptions&>(), ReleaseGil())
      .def("run", [](DecodeBench& bench, const DecodeWorkload& workload) { return bench.run(workload); }, ReleaseGil());

  module.def(
      "bench_decode",
      [](const ModelSource& source, const DecodeWorkload& workload, const EngineOptions& options, nb::handle progress) {
        return bench_decode(source, workload, options, reporting_to(progress));
      },
      ReleaseGil());
}

void bind_bench_linear(nb::module_& module) {
  nb::class_<MatrixShape>(module, "MatrixShape")
      .def(nb::init<>())
      .def_rw("rows", &MatrixShape::rows)
      .def_rw("columns", &MatrixShape::columns)
      .def_rw("sparsity", &MatrixShape::sparsity)
      .def_prop_rw(
          "mask", [](const MatrixShape& matrix) { return std::string(name_of(matrix.mask)); },
          [](MatrixShape& matrix, const std::string& name) { matrix.mask = synthetic_mask(name); });

  nb::class_<LinearReport::PathTime>(module, "PathTime")
      .def_ro("path", &LinearReport::PathTime::path)
      .def_ro("microseconds", &LinearReport::PathTime::microseconds);

  nb::class_<LinearReport::Batch>(module, "LinearBatch")
      .def_ro("batch", &LinearReport::Batch::batch)
      .def_ro("microseconds", &LinearReport::Batch::microseconds)
      .def_ro("baseline_microseconds", &LinearReport::Batch::baseline_microseconds)
      .def_ro("floor_microseconds", &LinearReport::Batch::floor_microseconds)
      .def_ro("error", &LinearReport::Batch::error)
      .def_ro("path", &LinearReport::Batch::path)
      .def_ro("paths", &LinearReport::Batch::paths);

  nb::class_<LinearReport>(module, "LinearReport")
      .def_ro("name", &LinearReport::name)
      .def_ro("rows", &LinearReport::rows)
      .def_ro("columns", &LinearReport::columns)
      .def_ro("device_name", &LinearReport::device_name)
      .def_ro("baseline", &LinearReport::baseline)
      .def_ro("format", &LinearReport::format)
      .def_ro("bits_per_weight", &LinearReport::bits_per_weight)
      .def_ro("residual_share", &LinearReport::residual_share)
      .def_ro("bytes_per_second", &LinearReport::bytes_per_second)
      .def_ro("batches", &LinearReport::batches);

  module.def("bench_matrix",
             nb::overload_cast<const MatrixShape&, const std::vector<int>&, const EngineOptions&, bool>(&bench_linear),
             ReleaseGil());
  module.def(
      "bench_block",
      [](const ModelSource& source, const std::vector<int>& batches, const EngineOptions& options, nb::handle progress,
         bool each_path) { return bench_linear(source, batches, options, reporting_to(progress), each_path); },
      ReleaseGil());
}

}  // namespace

void bind_tools(nb::module_& module) {
  bind_prune(module);
  bind_inspect(module);
  bind_bench_decode(module);
  bind_bench_linear(module);
}

}  // namespace halfweight::bindings
