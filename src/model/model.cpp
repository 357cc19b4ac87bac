#include "model/model.h"

#include <algorithm>
#include <atomic>
#include <set>

#include "base/parallel.h"
#include "base/portable.h"
#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "halfweight/error.h"
#include "model/decoder.h"
#include "model/families/families.h"

namespace halfweight {
namespace {

constexpr std::int64_t kElementsPerComparison = 1 << 17;

bool same_values(const Checkpoint& checkpoint, const std::string& first, const std::string& second) {
  const TensorInfo& a = checkpoint.info(first);
  const TensorInfo& b = checkpoint.info(second);
  if (a.type != b.type || a.shape != b.shape) return false;
  std::atomic<bool> same = true;
  parallel_for(ceil_div(a.elements(), kElementsPerComparison), [&](std::int64_t i) {
    if (!same) return;
    const std::int64_t start = i * kElementsPerComparison;
    const auto read = [&](const std::string& name) {
      std::string bytes(std::min(kElementsPerComparison, a.elements() - start) * a.type.bytes, '\0');
      checkpoint.read_stored(name, start, std::as_writable_bytes(std::span(bytes)));
      return bytes;
    };
    if (read(first) != read(second)) same = false;
  });
  return same;
}

void settle_prefixes(const Checkpoint& checkpoint, ModuleNames& names) {
  constexpr std::size_t kLength = std::string_view("model.").size();
  for (const OtherPrefixes& prefixes : names.other_prefixes) {
    if (!checkpoint.contains(text(prefixes.model, names.blocks.substr(kLength), "0.", names.query, ".weight")))
      continue;
    for (std::string* name : {&names.embedding, &names.positions, &names.project_in, &names.project_out,
                              &names.final_norm, &names.blocks}) {
      if (!name->empty()) name->replace(0, kLength, prefixes.model);
    }
    names.head.insert(0, prefixes.head);
    return;
  }
}

// Puts first the names under which the checkpoint has its experts. If it has none, the usual ones are reported missing.
void settle_experts(const Checkpoint& checkpoint, Decoder& decoder) {
  const auto layer = std::ranges::find(decoder.layers, true, &Layer::has_experts);
  if (layer == decoder.layers.end()) return;
  for (ExpertNames& names : decoder.mixture.names) {
    const std::string tensor =
        expert_tensor(decoder, names, static_cast<int>(layer - decoder.layers.begin()), 0, names.down);
    if (!checkpoint.contains(tensor)) continue;
    if (names.layout == TensorLayout::kExpertsTransposed && checkpoint.is_transposed_when_plain(tensor)) {
      names.layout = TensorLayout::kExperts;
    }
    std::swap(names, decoder.mixture.names.front());
    return;
  }
}

// `length` is the context that was asked for, or 0 for the default.
void settle_context(int length, Decoder& decoder) {
  if (!decoder.long_context) return;
  const LongContext& longer = *decoder.long_context;
  if (length == 0) {
    decoder.notices.push_back(text("the context is the model's original ", decoder.max_positions, " tokens; ",
                                   "--max-model-len gives up to ", longer.max_positions,
                                   ", with a RoPE that suits short texts a little less"));
  }
  if (length <= decoder.max_positions) return;
  decoder.notices.push_back(text("--max-model-len is above the model's original ", decoder.max_positions,
                                 " tokens, so short requests also get its RoPE for long contexts"));
  decoder.max_positions = std::min(length, longer.max_positions);
  decoder.ropes.front() = longer.rope(decoder.max_positions);
}

// What the names of all the decoder's tensors begin with, apart from the head's.
std::string decoder_prefix(const ModuleNames& names) {
  const std::string common(names.blocks.begin(), std::ranges::mismatch(names.blocks, names.embedding).in1);
  return common.substr(0, common.rfind('.') + 1);
}

// Tied weights may be saved under the embedding's name, the head's, or both. If both are saved and they differ, the
// head was trained separately and is used, as transformers does.
void settle_tied_head(const Checkpoint& checkpoint, const JsonObject& config, Decoder& decoder) {
  ModuleNames& names = decoder.names;
  const std::string embedding = names.embedding + ".weight";
  const std::string head = names.head + ".weight";
  if (!decoder.tied_head || !checkpoint.contains(head)) return;
  if (!checkpoint.contains(embedding)) {
    names.embedding = names.head;
  } else if (!same_values(checkpoint, embedding, head)) {
    decoder.tied_head = false;
    if (!config.is_set("tie_word_embeddings")) return;
    decoder.notices.push_back(
        text("config.json ties the head to the embedding, but ", head, " differs from it and is used"));
  }
}

// A quantized matrix has the type of the checkpoint's unquantized tensors, whatever the type of its scales.
DType stored_dtype(const Checkpoint& checkpoint, const std::vector<PlannedTensor>& planned) {
  const auto matrix = std::ranges::find(planned, TensorRole::kBlockMatrix, &PlannedTensor::role);
  return native_dtype(checkpoint.info(matrix->name).type);
}

void check_planned(const Checkpoint& checkpoint, const std::vector<PlannedTensor>& planned) {
  for (const PlannedTensor& tensor : planned) {
    const TensorInfo& stored = checkpoint.info(tensor.name);
    stored.require_float();
    if (stored.shape != tensor.shape) {
      throw Error(text("tensor ", shown(tensor.name), " has shape ", shape_text(stored.shape),
                       ", but the config asks for ", shape_text(tensor.shape), kCheckConfig));
    }
  }
}

// AutoGPTQ saves a bias of zeros for each quantized module that has no bias.
bool is_zero_bias(const Checkpoint& checkpoint, const TensorInfo& tensor, const std::set<std::string>& used) {
  return tensor.name.ends_with(".bias") && used.contains(module_of(tensor.name) + ".weight") && tensor.is_float() &&
         std::ranges::count(checkpoint.read_vector(tensor.name), 0.0F) == tensor.elements();
}

// An unused tensor inside the decoder is refused, since the config then describes a different model. A tensor outside
// it, such as a value head from fine-tuning, cannot change the logits.
void check_unplanned(const Checkpoint& checkpoint, const std::vector<PlannedTensor>& planned, const Decoder& decoder,
                     const std::string& root, std::vector<std::string>& notices) {
  const ModuleNames& names = decoder.names;
  std::set<std::string> used = {names.head + ".weight"};
  for (const PlannedTensor& tensor : planned) used.insert(tensor.name);

  std::vector<std::string> outside;
  for (const SafetensorsFile& shard : checkpoint.files()) {
    for (const StoredTensor& tensor : shard.tensors) {
      const std::string& name = tensor.info.name;
      if (used.contains(name) || name.find(names.ignored) != std::string::npos) continue;
      if (is_zero_bias(checkpoint, tensor.info, used)) continue;
      if (name.starts_with(root) || name.starts_with(names.head + ".")) {
        throw Error(text("the checkpoint has tensor ", shown(name), ", but the config describes a ", decoder.family,
                         " model of ", decoder.layers.size(), " layers without it", kCheckConfig));
      }
      outside.push_back(name);
    }
  }
  if (!outside.empty()) {
    notices.push_back(text("tensors outside the language model are not used: ", shown(outside.front()),
                           outside.size() > 1 ? text(" and ", outside.size() - 1, " more") : ""));
  }
}

void note_rounding(const Checkpoint& checkpoint, const std::vector<PlannedTensor>& planned, DType dtype,
                   std::vector<std::string>& notices) {
  std::set<std::string_view> rounded;
  for (const PlannedTensor& tensor : planned) {
    const ElementType type = checkpoint.info(tensor.name).type;
    const bool is_matrix = tensor.role != TensorRole::kNorm && tensor.role != TensorRole::kBias;
    if (is_matrix && type != element_type(dtype)) rounded.insert(long_name(type));
  }
  for (const std::string_view type : rounded) {
    notices.push_back(text("the checkpoint's ", type, " weights run in ", long_name(element_type(dtype))));
  }
}

// Ids outside the vocabulary, such as -1, are a way to say that there is no such token.
std::vector<Token> special_tokens(std::span<const JsonObject> configs, const std::string& key, int vocab_size) {
  std::vector<Token> tokens;
  std::set<std::int64_t> seen;
  for (const JsonObject& config : configs) {
    for (const std::int64_t id : config.find<std::vector<std::int64_t>>(key).value_or(std::vector<std::int64_t>{})) {
      if (id >= 0 && id < vocab_size && seen.insert(id).second) tokens.push_back(static_cast<Token>(id));
    }
  }
  return tokens;
}

void assign_activations(Model& model, Activations asked) {
  for (PlannedMatrix& matrix : model.plan.matrices) {
    if (!matrix.is_compressible() || matrix.holds_experts()) continue;
    const bool declared =
        model.declares_fp8_activations && matrix.quantization && matrix.quantization->type == LevelType::kFp8;
    matrix.fp8_activations = asked == Activations::kAuto ? declared : asked == Activations::kFp8;
  }
}

CheckpointModel open_for_context(const std::filesystem::path& folder, DType dtype, int context) {
  const JsonObject config = read_config(folder);
  Decoder decoder = describe_decoder(config);
  const auto checkpoint = std::make_shared<const Checkpoint>(folder);

  settle_context(context, decoder);
  settle_prefixes(*checkpoint, decoder.names);
  const std::string root = decoder_prefix(decoder.names);
  settle_tied_head(*checkpoint, config, decoder);
  auto as_published = std::make_shared<const Decoder>(decoder);
  settle_experts(*checkpoint, decoder);

  Model model{.family = decoder.family, .tensors = checkpoint, .max_positions = decoder.max_positions};
  model.notices = decoder.notices;
  model.declares_fp8_activations =
      checkpoint->is_quantized() && read_folder_quantization(folder).value_or(QuantizationConfig{}).has_fp8_activations;
  model.plan = make_plan(decoder, DType::kBFloat16);
  const std::vector<PlannedTensor> planned = tensors_of(model.plan);
  check_planned(*checkpoint, planned);
  check_unplanned(*checkpoint, planned, decoder, root, model.notices);
  assign_quantization(model.plan, *checkpoint, model.notices);
  // The tensors decide, not the config's `dtype` or `torch_dtype`, which converters often leave stale.
  model.plan.dtype = dtype == DType::kAuto ? stored_dtype(*checkpoint, planned) : dtype;
  note_rounding(*checkpoint, planned, model.plan.dtype, model.notices);

  const std::vector configs = {read_generation_config(folder), config, config.object("text_config")};
  model.eos_token_ids = special_tokens(configs, "eos_token_id", decoder.vocab_size);
  const std::vector<Token> starts = special_tokens(configs, "bos_token_id", decoder.vocab_size);
  if (!starts.empty()) model.bos_token_id = starts.front();
  return {std::move(model), checkpoint, std::move(as_published)};
}

Model open_source(const ModelSource& source, DType dtype, int context) {
  return source.generator ? source.generator->open(dtype) : open_for_context(source.name, dtype, context).model;
}

}  // namespace

CheckpointModel open_checkpoint(const std::filesystem::path& folder, DType dtype) {
  return open_for_context(folder, dtype, 0);
}

std::vector<std::string> unplanned_modules(const CheckpointModel& source) {
  std::set<std::string> planned;
  for (const PlannedTensor& tensor : tensors_of(source.model.plan)) planned.insert(tensor.name);
  std::vector<std::string> modules;
  for (const TensorInfo* tensor : source.checkpoint->tensors()) {
    const bool is_matrix = tensor->shape.size() == 2 && tensor->name.ends_with(".weight");
    if (is_matrix && !planned.contains(tensor->name)) modules.push_back(module_of(tensor->name));
  }
  return modules;
}

Model open_model(const ModelSource& source, DType dtype) { return open_source(source, dtype, 0); }

Model open_model(const ModelSource& source, const EngineOptions& options) {
  Model model = open_source(source, options.dtype, options.max_model_len);
  assign_storage(model.plan, storage_of(options));
  assign_activations(model, options.activations);
  if (options.kv_cache_dtype == KvCacheDType::kFp8) {
    for (Block& block : model.plan.blocks) block.attention.cache = CacheType::kFp8;
  }
  if (options.values == Values::kInt8 && model.plan.is_quantized()) {
    model.notices.emplace_back(
        "the checkpoint is quantized already, so --values int8 rounds only a head that it left unquantized");
  }
  return model;
}

}  // namespace halfweight
