#include <filesystem>
#include <vector>

#include "bindings/bindings.h"
#include "halfweight/eval.h"
#include "halfweight/prune.h"

namespace halfweight::bindings {

void bind_quality(nb::module_& module) {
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

}  // namespace halfweight::bindings
