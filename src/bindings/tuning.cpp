#include "bindings/bindings.h"
#include "halfweight/bench.h"
#include "halfweight/tune.h"

namespace halfweight::bindings {
namespace {

void bind_tune(nb::module_& module) {
  nb::class_<TuneReport::Choice>(module, "TunedChoice")
      .def_ro("subject", &TuneReport::Choice::subject)
      .def_ro("setting", &TuneReport::Choice::setting)
      .def_ro("built_in", &TuneReport::Choice::built_in)
      .def_ro("tuned", &TuneReport::Choice::tuned)
      .def_ro("built_in_loss", &TuneReport::Choice::built_in_loss)
      .def_ro("tuned_loss", &TuneReport::Choice::tuned_loss);

  nb::class_<TuneReport>(module, "TuneReport")
      .def_ro("device_name", &TuneReport::device_name)
      .def_ro("table", &TuneReport::table)
      .def_ro("seconds", &TuneReport::seconds)
      .def_ro("choices", &TuneReport::choices);

  module.def(
      "tune",
      [](const ModelSource& source, const EngineOptions& options, nb::handle progress) {
        return tune(source, options, reporting_to(progress));
      },
      ReleaseGil());
}

void bind_bench_attention(nb::module_& module) {
  nb::class_<AttentionWorkload>(module, "AttentionWorkload")
      .def(nb::init<>())
      .def_rw("heads", &AttentionWorkload::heads)
      .def_rw("kv_heads", &AttentionWorkload::kv_heads)
      .def_rw("head_dim", &AttentionWorkload::head_dim)
      .def_rw("batches", &AttentionWorkload::batches)
      .def_rw("contexts", &AttentionWorkload::contexts)
      .def_rw("prefill", &AttentionWorkload::prefill);

  nb::class_<AttentionCase>(module, "AttentionCase")
      .def_ro("heads", &AttentionCase::heads)
      .def_ro("kv_heads", &AttentionCase::kv_heads)
      .def_ro("head_dim", &AttentionCase::head_dim)
      .def_ro("batch", &AttentionCase::batch)
      .def_ro("context", &AttentionCase::context);

  nb::class_<AttentionReport::Timing>(module, "AttentionTiming")
      .def_ro("size", &AttentionReport::Timing::size)
      .def_ro("microseconds", &AttentionReport::Timing::microseconds)
      .def_ro("synchronized_microseconds", &AttentionReport::Timing::synchronized_microseconds)
      .def_ro("floor_microseconds", &AttentionReport::Timing::floor_microseconds)
      .def_ro("operations", &AttentionReport::Timing::operations);

  nb::class_<AttentionReport>(module, "AttentionReport")
      .def_ro("device_name", &AttentionReport::device_name)
      .def_ro("dtype", &AttentionReport::dtype)
      .def_ro("bytes_per_second", &AttentionReport::bytes_per_second)
      .def_ro("cases", &AttentionReport::cases);

  module.def(
      "bench_attention",
      [](const std::optional<ModelSource>& source, const AttentionWorkload& workload, const EngineOptions& options,
         nb::handle progress) {
        return source ? bench_attention(*source, workload, options, reporting_to(progress))
                      : bench_attention(workload, options, reporting_to(progress));
      },
      nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), ReleaseGil());
}

}  // namespace

void bind_tuning(nb::module_& module) {
  bind_tune(module);
  bind_bench_attention(module);
}

}  // namespace halfweight::bindings
