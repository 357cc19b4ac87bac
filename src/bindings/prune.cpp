#include "halfweight/prune.h"

#include <filesystem>
#include <vector>

#include "bindings/bindings.h"

namespace halfweight::bindings {
namespace {

PruneReport prune_from_python(const std::filesystem::path& model, const std::filesystem::path& output,
                              PruneOptions options, const Progress& progress, nb::handle write_calibration) {
  if (!write_calibration.is_none()) {
    options.write_calibration = [write_calibration](int samples, int window) {
      const nb::gil_scoped_acquire gil;
      return nb::cast<std::vector<std::vector<Token>>>(write_calibration(samples, window));
    };
  }
  return prune(model, output, options, progress);
}

}  // namespace

void bind_prune(nb::module_& module) {
  nb::enum_<PruneMethod>(module, "PruneMethod")
      .value("auto", PruneMethod::kAuto)
      .value("wanda", PruneMethod::kWanda)
      .value("magnitude", PruneMethod::kMagnitude)
      .value("ria", PruneMethod::kRia)
      .value("sparsegpt", PruneMethod::kSparseGpt)
      .value("admm", PruneMethod::kAdmm);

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
  module.def("prune", &prune_from_python, nb::arg("model"), nb::arg("output"), nb::arg("options"), nb::arg("progress"),
             nb::arg("write_calibration").none() = nb::none(), ReleaseGil());

  nb::class_<PruneQuality>(module, "PruneQuality")
      .def_ro("perplexity_before", &PruneQuality::perplexity_before)
      .def_ro("perplexity_after", &PruneQuality::perplexity_after)
      .def_ro("held_out_tokens", &PruneQuality::held_out_tokens)
      .def_ro("badly_hurt", &PruneQuality::badly_hurt)
      .def_ro("comparison", &PruneQuality::comparison)
      .def_ro("not_measured", &PruneQuality::not_measured);

  module.def("measure_pruning", &measure_pruning, ReleaseGil());
}

}  // namespace halfweight::bindings
