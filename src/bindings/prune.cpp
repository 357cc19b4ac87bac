// Pruning, and the perplexity that it is judged by.
#include "halfweight/prune.h"

#include <filesystem>
#include <vector>

#include "bindings/bindings.h"
#include "halfweight/eval.h"

namespace halfweight::bindings {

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

  nb::class_<PruneQuality>(module, "PruneQuality")
      .def_ro("perplexity_before", &PruneQuality::perplexity_before)
      .def_ro("perplexity_after", &PruneQuality::perplexity_after)
      .def_ro("held_out_tokens", &PruneQuality::held_out_tokens)
      .def_ro("badly_hurt", &PruneQuality::badly_hurt)
      .def_ro("not_measured", &PruneQuality::not_measured);

  module.def(
      "measure_pruning",
      [](const std::filesystem::path& model, const std::filesystem::path& output, const PruneOptions& options,
         nb::handle progress) { return measure_pruning(model, output, options, reporting_to(progress)); },
      ReleaseGil());
}

void bind_eval(nb::module_& module) {
  module.attr("EVAL_WINDOW") = kEvalWindow;
  nb::class_<EvalOptions>(module, "EvalOptions")
      .def(nb::init<>())
      .def_rw("window", &EvalOptions::window)
      .def_rw("max_windows", &EvalOptions::max_windows);

  nb::class_<EvalReport>(module, "EvalReport")
      .def_ro("device", &EvalReport::device)
      .def_ro("perplexity", &EvalReport::perplexity)
      .def_ro("tokens", &EvalReport::tokens)
      .def_ro("windows", &EvalReport::windows)
      .def_ro("window", &EvalReport::window)
      .def_ro("seconds", &EvalReport::seconds)
      .def_ro("notices", &EvalReport::notices);

  module.def(
      "evaluate",
      [](const ModelSource& source, const std::vector<Token>& tokens, const EvalOptions& options,
         const EngineOptions& engine_options,
         nb::handle progress) { return evaluate(source, tokens, options, engine_options, reporting_to(progress)); },
      ReleaseGil());
}

}  // namespace halfweight::bindings
