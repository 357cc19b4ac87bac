#include "halfweight/bench.h"

#include <vector>

#include "bench/synthetic/models.h"
#include "bindings/bindings.h"
#include "halfweight/step_bench.h"
#include "halfweight/tune.h"

namespace halfweight::bindings {
namespace {

void bind_synthetic(nb::module_& module) {
  nb::class_<SyntheticModel>(module, "SyntheticModel", "A named model shape with generated weights, for benchmarks.")
      .def(
          "__init__",
          [](SyntheticModel* model, const std::string& shape, double sparsity, const std::string& mask) {
            new (model) SyntheticModel{shape, sparsity, synthetic_mask(mask)};
          },
          nb::arg("shape"), nb::arg("sparsity") = SyntheticModel{}.sparsity,
          nb::arg("mask") = std::string(name_of(SyntheticModel{}.mask)))
      .def_ro("shape", &SyntheticModel::shape)
      .def_ro("sparsity", &SyntheticModel::sparsity)
      .def_prop_ro("mask", [](const SyntheticModel& model) { return std::string(name_of(model.mask)); });

  module.def("synthetic_shapes", &synthetic_shapes);
  module.def("synthetic_config", &synthetic_config);
}

void bind_bench_decode(nb::module_& module) {
  nb::class_<Techniques>(module, "Techniques")
      .def(nb::init<>())
      .def_rw("unified_softmax", &Techniques::unified_softmax)
      .def_rw("flat_gemm", &Techniques::flat_gemm)
      .def_rw("dispatch", &Techniques::dispatch)
      .def_rw("persistent", &Techniques::persistent);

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
      .def_ro("layer_floor_microseconds", &DecodeReport::PhaseTime::layer_floor_microseconds)
      .def_ro("operations", &DecodeReport::PhaseTime::operations);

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

  module.def("bench_decode", &bench_decode, ReleaseGil());
}

void bind_bench_step(nb::module_& module) {
  nb::class_<StepPart>(module, "StepPart")
      .def(nb::init<>())
      .def_rw("requests", &StepPart::requests)
      .def_rw("tokens", &StepPart::tokens)
      .def_rw("cached", &StepPart::cached);

  nb::class_<StepWorkload>(module, "StepWorkload")
      .def(nb::init<>())
      .def_rw("steps", &StepWorkload::steps)
      .def_rw("seconds", &StepWorkload::seconds)
      .def_rw("profile", &StepWorkload::profile);

  nb::class_<StepReport::Timing>(module, "StepTiming")
      .def_ro("tokens", &StepReport::Timing::tokens)
      .def_ro("repeats", &StepReport::Timing::repeats)
      .def_ro("microseconds", &StepReport::Timing::microseconds)
      .def_ro("floor_microseconds", &StepReport::Timing::floor_microseconds)
      .def_ro("operations", &StepReport::Timing::operations)
      .def_ro("phases", &StepReport::Timing::phases);

  nb::class_<StepReport>(module, "StepReport")
      .def_ro("engine", &StepReport::engine)
      .def_ro("bytes_per_second", &StepReport::bytes_per_second)
      .def_ro("steps", &StepReport::steps);

  nb::class_<StepBench>(module, "StepBench")
      .def(nb::init<const ModelSource&, EngineOptions, StepWorkload, const Progress&, const Techniques&>(),
           ReleaseGil())
      .def("run", &StepBench::run, ReleaseGil());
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
      nb::overload_cast<const ModelSource&, const std::vector<int>&, const EngineOptions&, const Progress&, bool>(
          &bench_linear),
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
         const Progress& progress) {
        return source ? bench_attention(*source, workload, options, progress)
                      : bench_attention(workload, options, progress);
      },
      nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), ReleaseGil());
}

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

  module.def("tune", &tune, ReleaseGil());
}

}  // namespace

void bind_bench(nb::module_& module) {
  bind_synthetic(module);
  bind_bench_decode(module);
  bind_bench_step(module);
  bind_bench_linear(module);
  bind_bench_attention(module);
  bind_tune(module);
}

}  // namespace halfweight::bindings
