#include "halfweight/eval.h"

#include <nanobind/stl/map.h>

#include <vector>

#include "bindings/bindings.h"

namespace halfweight::bindings {
namespace {

// Lets work that runs without the GIL read a Python iterator of passages. The result does not own the iterator, so it
// is good for the length of one call.
EvalText reading_from(nb::handle passages) {
  const auto next = [passages]() -> std::optional<Passage> {
    const nb::gil_scoped_acquire gil;
    const nb::object passage = nb::builtins()["next"](passages, nb::none());
    if (passage.is_none()) return std::nullopt;
    return nb::cast<Passage>(passage);
  };
  return {.next = next};
}

void bind_comparison(nb::module_& module) {
  nb::class_<CompareOptions>(module, "CompareOptions")
      .def(nb::init<>())
      .def_rw("window", &CompareOptions::window)
      .def_rw("max_windows", &CompareOptions::max_windows)
      .def_rw("source_dtype", &CompareOptions::source_dtype)
      .def_rw("turn_bytes", &CompareOptions::turn_bytes);

  nb::class_<Divergence>(module, "Divergence")
      .def_ro("tokens", &Divergence::tokens)
      .def_ro("kl", &Divergence::kl)
      .def_ro("top1_agreement", &Divergence::top1_agreement)
      .def_ro("perplexity", &Divergence::perplexity)
      .def_ro("source_perplexity", &Divergence::source_perplexity);

  nb::enum_<Verdict>(module, "Verdict")
      .value("intact", Verdict::kIntact)
      .value("close", Verdict::kClose)
      .value("degraded", Verdict::kDegraded)
      .value("hurt", Verdict::kHurt)
      .value("badly_hurt", Verdict::kBadlyHurt);
  module.def("verdict_of", &verdict_of);

  nb::class_<Comparison, EvalReport>(module, "Comparison")
      .def_ro("kl", &Comparison::kl)
      .def_ro("top1_agreement", &Comparison::top1_agreement)
      .def_ro("source_perplexity", &Comparison::source_perplexity)
      .def_ro("kinds", &Comparison::kinds)
      .def_ro("verdict", &Comparison::verdict)
      .def_ro("weight_bytes", &Comparison::weight_bytes)
      .def_ro("source_weight_bytes", &Comparison::source_weight_bytes);

  module.def(
      "compare",
      [](const ModelSource& model, const ModelSource& source, nb::handle passages, const CompareOptions& options,
         const EngineOptions& engine_options, const Progress& progress) {
        return compare(model, source, reading_from(passages), options, engine_options, progress);
      },
      ReleaseGil());
}

}  // namespace

void bind_eval(nb::module_& module) {
  module.attr("EVAL_WINDOW") = kEvalWindow;
  nb::class_<Passage>(module, "Passage")
      .def(nb::init<std::vector<Token>, std::optional<int>, std::string>(), nb::arg("tokens"),
           nb::arg("first_scored") = nb::none(), nb::arg("kind") = Passage{}.kind)
      .def_ro("tokens", &Passage::tokens)
      .def_ro("first_scored", &Passage::first_scored)
      .def_ro("kind", &Passage::kind);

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
      [](const ModelSource& source, nb::handle passages, const EvalOptions& options,
         const EngineOptions& engine_options, const Progress& progress) {
        return evaluate(source, reading_from(passages), options, engine_options, progress);
      },
      ReleaseGil());
  bind_comparison(module);
}

}  // namespace halfweight::bindings
