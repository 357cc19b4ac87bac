#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>

#include <filesystem>
#include <string>
#include <tuple>
#include <vector>

#include "bindings/bindings.h"
#include "compress/quantized_writer.h"
#include "halfweight/prune.h"
#include "halfweight/quantize.h"

namespace halfweight::bindings {
namespace {

template <typename T>
using HostArray = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

/// The result does not own `write`, so it is good for the length of one call.
decltype(CalibrationOptions::write) calibration_writer(nb::handle write) {
  if (write.is_none()) return {};
  return [write](int samples, int window) {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::vector<std::vector<Token>>>(write(samples, window));
  };
}

PruneReport prune_from_python(const std::filesystem::path& model, const std::filesystem::path& output,
                              PruneOptions options, const Progress& progress, nb::handle write_calibration) {
  options.write_calibration = calibration_writer(write_calibration);
  return prune(model, output, options, progress);
}

QuantizeReport quantize_from_python(const std::filesystem::path& model, const std::filesystem::path& output,
                                    QuantizeOptions options, const Progress& progress, nb::handle write_calibration) {
  options.calibration.write = calibration_writer(write_calibration);
  return quantize(model, output, options, progress);
}

int int4_group_size(int asked, const std::vector<int>& widths) {
  return choose_quantization(Values::kInt4, asked, widths).group_size;
}

void write_int4_copy(const std::filesystem::path& model, const std::filesystem::path& output, int group_size,
                     const std::vector<std::string>& matrices, const std::vector<std::string>& plain_modules,
                     nb::handle levels_of) {
  const QuantizedLayers layers{choose_quantization(Values::kInt4, group_size, {}), matrices, plain_modules};
  write_quantized_copy(model, output, layers, [&](const std::string& name) {
    const nb::gil_scoped_acquire gil;
    const auto [levels, scales] = nb::cast<std::tuple<HostArray<std::uint8_t>, HostArray<float>>>(levels_of(name));
    const auto copy = [](const auto& array) { return std::vector(array.data(), array.data() + array.size()); };
    return format::QuantizedRows{.levels = copy(levels), .scales = copy(scales)};
  });
}

void bind_quantize(nb::module_& module) {
  nb::class_<QuantizeOptions>(module, "QuantizeOptions")
      .def(nb::init<>())
      .def_rw("values", &QuantizeOptions::values)
      .def_rw("group_size", &QuantizeOptions::group_size)
      .def_rw("calibration", &QuantizeOptions::calibration)
      .def_rw("tokenizer", &QuantizeOptions::tokenizer);

  nb::class_<QuantizeReport, CompressionReport>(module, "QuantizeReport")
      .def_ro("values", &QuantizeReport::values)
      .def_ro("group_size", &QuantizeReport::group_size);

  module.def("quantize", &quantize_from_python, nb::arg("model"), nb::arg("output"), nb::arg("options"),
             nb::arg("progress"), nb::arg("write_calibration").none() = nb::none(), ReleaseGil());
  module.def("int4_group_size", &int4_group_size);
  module.def("write_int4_copy", &write_int4_copy, ReleaseGil());
}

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

  nb::class_<PruneReport, CompressionReport>(module, "PruneReport").def_ro("method", &PruneReport::method);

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

}  // namespace

void bind_compress(nb::module_& module) {
  nb::class_<CalibrationOptions>(module, "CalibrationOptions")
      .def(nb::init<>())
      .def_rw("device", &CalibrationOptions::device)
      .def_rw("dtype", &CalibrationOptions::dtype)
      .def_rw("windows", &CalibrationOptions::windows)
      .def_rw("samples", &CalibrationOptions::samples)
      .def_rw("window", &CalibrationOptions::window)
      .def_rw("seed", &CalibrationOptions::seed)
      .def_rw("token_count", &CalibrationOptions::token_count)
      .def_rw("prompt_start", &CalibrationOptions::prompt_start);

  nb::class_<HeldOutSize>(module, "HeldOutSize")
      .def_ro("samples", &HeldOutSize::samples)
      .def_ro("window", &HeldOutSize::window);

  nb::class_<CalibrationSize>(module, "CalibrationSize")
      .def_ro("samples", &CalibrationSize::samples)
      .def_ro("window", &CalibrationSize::window)
      .def_ro("least_window", &CalibrationSize::least_window)
      .def_ro("held_out", &CalibrationSize::held_out);

  module.def("calibration_size", &calibration_size, ReleaseGil());

  nb::class_<CompressionReport>(module, "CompressionReport")
      .def_ro("device", &CompressionReport::device)
      .def_ro("matrices", &CompressionReport::matrices)
      .def_ro("weights", &CompressionReport::weights)
      .def_ro("zeros", &CompressionReport::zeros)
      .def_ro("calibration_windows", &CompressionReport::calibration_windows)
      .def_ro("calibration_tokens", &CompressionReport::calibration_tokens)
      .def_ro("calibrated_experts", &CompressionReport::calibrated_experts)
      .def_ro("seldom_reached_experts", &CompressionReport::seldom_reached_experts)
      .def_ro("unreached_experts", &CompressionReport::unreached_experts)
      .def_ro("bytes", &CompressionReport::bytes)
      .def_ro("seconds", &CompressionReport::seconds)
      .def_ro("notices", &CompressionReport::notices);

  bind_prune(module);
  bind_quantize(module);
}

}  // namespace halfweight::bindings
