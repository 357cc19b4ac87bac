#include <exception>
#include <string>

#include "base/memory.h"
#include "bindings/bindings.h"
#include "halfweight/error.h"
#include "model/model.h"

namespace halfweight::bindings {
namespace {

/// Raises a class of `halfweight.errors`. Messages quote names from files, which need not be UTF-8.
void set_error(const char* type, const std::string& message) {
  const auto text = nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
  PyErr_SetObject(nb::module_::import_("halfweight.errors").attr(type).ptr(), text.ptr());
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const InvalidArgument& error) {
    set_error("InvalidArgument", error.what());
  } catch (const EngineDead& error) {
    set_error("EngineDeadError", error.what());
  } catch (const OutOfMemory& error) {
    set_error("OutOfMemory", error.what());
  } catch (const Error& error) {
    set_error("Error", error.what());
  }
}

void bind_options(nb::module_& module) {
  nb::enum_<Device>(module, "Device")
      .value("auto", Device::kAuto)
      .value("cpu", Device::kCpu)
      .value("cuda", Device::kCuda);
  nb::enum_<Format>(module, "Format")
      .value("auto", Format::kAuto)
      .value("bitmap", Format::kBitmap)
      .value("dense", Format::kDense)
      .value("three_layer", Format::kThreeLayer);
  nb::enum_<Values>(module, "Values")
      .value("exact", Values::kExact)
      .value("int8", Values::kInt8)
      .value("int4", Values::kInt4)
      .value("fp8", Values::kFp8);
  nb::enum_<DType>(module, "DType")
      .value("auto", DType::kAuto)
      .value("bfloat16", DType::kBFloat16)
      .value("float16", DType::kFloat16);
  nb::enum_<Activations>(module, "Activations")
      .value("auto", Activations::kAuto)
      .value("exact", Activations::kExact)
      .value("fp8", Activations::kFp8);
  nb::enum_<KvCacheDType>(module, "KvCacheDType").value("auto", KvCacheDType::kAuto).value("fp8", KvCacheDType::kFp8);

  nb::class_<EngineOptions>(module, "EngineOptions")
      .def(nb::init<>())
      .def_rw("device", &EngineOptions::device)
      .def_rw("format", &EngineOptions::format)
      .def_rw("values", &EngineOptions::values)
      .def_rw("dtype", &EngineOptions::dtype)
      .def_rw("activations", &EngineOptions::activations)
      .def_rw("kv_cache_dtype", &EngineOptions::kv_cache_dtype)
      .def_rw("max_model_len", &EngineOptions::max_model_len)
      .def_rw("kv_cache_tokens", &EngineOptions::kv_cache_tokens)
      .def_rw("gpu_memory_utilization", &EngineOptions::gpu_memory_utilization)
      .def_rw("max_num_seqs", &EngineOptions::max_num_seqs)
      .def_rw("max_num_batched_tokens", &EngineOptions::max_num_batched_tokens)
      .def_rw("max_mixed_tokens", &EngineOptions::max_mixed_tokens)
      .def_rw("num_speculative_tokens", &EngineOptions::num_speculative_tokens)
      .def_rw("enable_prefix_caching", &EngineOptions::enable_prefix_caching);

  module.def(
      "context_length", [](const ModelSource& source) { return open_model(source, DType::kAuto).max_positions; },
      ReleaseGil(), "The most tokens that the model can attend to.");
  module.def(
      "available_host_memory", [] { return free_memory(); },
      "The bytes that this process can still take, within its container's limit.");
  module.def("device_notices", &device_notices, ReleaseGil(), "Why `Device.auto` passes over the GPU, if it does.");
  module.def("cuda_available", &cuda_available, ReleaseGil(),
             "Whether this build has the CUDA back end and this machine has a GPU that it supports.");
}

}  // namespace
}  // namespace halfweight::bindings

NB_MODULE(_native, module) {
  namespace bindings = halfweight::bindings;
  nanobind::set_leak_warnings(false);  // An engine that a traceback keeps alive until exit is no leak.
  nanobind::register_exception_translator(bindings::translate);
  module.attr("__version__") = HALFWEIGHT_VERSION;
  bindings::bind_options(module);
  bindings::bind_engine(module);
  bindings::bind_compress(module);
  bindings::bind_eval(module);
  bindings::bind_inspect(module);
  bindings::bind_bench(module);
  bindings::bind_conversion(module);
  bindings::bind_pack(module);
  bindings::bind_packed_linear(module);
}
