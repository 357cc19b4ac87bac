#include "halfweight/engine.h"

#include <nanobind/stl/pair.h>

#include <cstring>

#include "bindings/bindings.h"
#include "engine/validation.h"
#include "halfweight/engine_loop.h"

namespace halfweight::bindings {
namespace {

/// The entries are tuples, which are cheaper than objects: a position can have as many as the vocabulary.
nb::list entries(const PositionLogprobs& position) {
  nb::list result;
  const auto append = [&](const Logprob& entry) {
    result.append(nb::make_tuple(entry.token, entry.logprob, entry.rank));
  };
  append(position.chosen);
  for (const Logprob& entry : position.top) append(entry);
  return result;
}

void bind_request(nb::module_& module) {
  nb::class_<SamplingParams>(module, "SamplingParams")
      .def(nb::init<>())
      .def_rw("max_tokens", &SamplingParams::max_tokens, nb::for_setter(nb::arg("value").none()))
      .def_rw("temperature", &SamplingParams::temperature)
      .def_rw("top_k", &SamplingParams::top_k)
      .def_rw("top_p", &SamplingParams::top_p)
      .def_rw("min_p", &SamplingParams::min_p)
      .def_rw("presence_penalty", &SamplingParams::presence_penalty)
      .def_rw("frequency_penalty", &SamplingParams::frequency_penalty)
      .def_rw("repetition_penalty", &SamplingParams::repetition_penalty)
      .def_rw("seed", &SamplingParams::seed)
      .def_rw("stop_token_ids", &SamplingParams::stop_token_ids)
      .def_rw("ignore_eos", &SamplingParams::ignore_eos)
      .def_rw("logprobs", &SamplingParams::logprobs)
      .def_rw("prompt_logprobs", &SamplingParams::prompt_logprobs)
      .def_rw("logit_bias", &SamplingParams::logit_bias)
      .def_rw("constrained", &SamplingParams::constrained)
      .def_rw("min_tokens", &SamplingParams::min_tokens);

  nb::class_<Request>(module, "Request")
      .def(nb::init<std::vector<Token>, SamplingParams, int>())
      .def_rw("cache_salt", &Request::cache_salt);

  nb::class_<PositionLogprobs>(module, "PositionLogprobs").def("entries", &entries);

  nb::enum_<FinishReason>(module, "FinishReason")
      .value("none", FinishReason::kNone)
      .value("stop", FinishReason::kStop)
      .value("length", FinishReason::kLength)
      .value("error", FinishReason::kError);

  nb::class_<Output>(module, "Output")
      .def_ro("request", &Output::request)
      .def_ro("tokens", &Output::tokens)
      .def_ro("logprobs", &Output::logprobs)
      .def_ro("prompt_logprobs", &Output::prompt_logprobs)
      .def_ro("cached_tokens", &Output::cached_tokens)
      .def_ro("finish_reason", &Output::finish_reason)
      .def_ro("error", &Output::error);
}

/// The methods that `Engine` and `EngineLoop` share.
template <typename Runner>
nb::class_<Runner> bind_runner(nb::module_& module, const char* name) {
  return nb::class_<Runner>(module, name)
      .def(nb::init<const ModelSource&, const EngineOptions&, int, const Progress&>(), ReleaseGil())
      .def_prop_ro("info", &Runner::info, nb::rv_policy::copy)  // A reference would keep the device's memory.
      .def("metrics", &Runner::metrics)
      .def(
          "add", [](Runner& self, const std::vector<Request>& requests) { return self.add(requests); }, ReleaseGil())
      .def("abort", &Runner::abort)
      .def("allow", [](Runner& self, RequestId request, const nb::bytes& mask) {
        std::vector<std::uint32_t> words((mask.size() / sizeof(std::uint32_t)) + 1);
        std::memcpy(words.data(), mask.data(), mask.size());
        self.allow(request, words);
      });
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_request(module);

  nb::class_<EngineInfo>(module, "EngineInfo")
      .def_ro("device", &EngineInfo::device)
      .def_ro("device_name", &EngineInfo::device_name)
      .def_ro("dtype", &EngineInfo::dtype)
      .def_ro("vocab_size", &EngineInfo::vocab_size)
      .def_ro("token_count", &EngineInfo::token_count)
      .def_ro("max_model_len", &EngineInfo::max_model_len)
      .def_ro("max_num_seqs", &EngineInfo::max_num_seqs)
      .def_ro("max_num_batched_tokens", &EngineInfo::max_num_batched_tokens)
      .def_ro("kv_cache_tokens", &EngineInfo::kv_cache_tokens)
      .def_ro("kv_bytes_per_token", &EngineInfo::kv_bytes_per_token)
      .def_ro("weight_bytes", &EngineInfo::weight_bytes)
      .def_ro("step_weight_bytes", &EngineInfo::step_weight_bytes)
      .def_ro("dense_step_weight_bytes", &EngineInfo::dense_step_weight_bytes)
      .def_ro("eos_token_ids", &EngineInfo::eos_token_ids)
      .def_ro("notices", &EngineInfo::notices);

  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("attention_heads", &EngineStats::attention_heads)
      .def_ro("softmax_fallbacks", &EngineStats::softmax_fallbacks)
      .def_ro("persistent_steps", &EngineStats::persistent_steps);

  nb::class_<EngineMetrics>(module, "EngineMetrics")
      .def_ro("waiting", &EngineMetrics::waiting)
      .def_ro("running", &EngineMetrics::running)
      .def_ro("total_pages", &EngineMetrics::total_pages)
      .def_ro("used_pages", &EngineMetrics::used_pages)
      .def_ro("cached_pages", &EngineMetrics::cached_pages)
      .def_ro("prompt_tokens", &EngineMetrics::prompt_tokens)
      .def_ro("cached_prompt_tokens", &EngineMetrics::cached_prompt_tokens)
      .def_ro("generated_tokens", &EngineMetrics::generated_tokens)
      .def_ro("preemptions", &EngineMetrics::preemptions)
      .def_ro("steps", &EngineMetrics::steps)
      .def_ro("drafted_tokens", &EngineMetrics::drafted_tokens)
      .def_ro("accepted_tokens", &EngineMetrics::accepted_tokens);

  module.def(
      "check_request", [](const Request& request, const EngineInfo& info) { checked_request(request, info); },
      ReleaseGil());

  bind_runner<Engine>(module, "Engine")
      .def("stats", &Engine::stats, ReleaseGil())
      .def("step", &Engine::step, ReleaseGil());

  bind_runner<EngineLoop>(module, "EngineLoop")
      .def("failure", &EngineLoop::failure)
      .def("fileno", &EngineLoop::descriptor)
      .def("take", &EngineLoop::take, nb::arg("limit") = SIZE_MAX)
      .def("close", &EngineLoop::close, ReleaseGil());
}

}  // namespace halfweight::bindings
