#include "backend/gpu/tuning/table.h"

#include <algorithm>
#include <cctype>
#include <limits>
#include <random>

#include "base/text.h"
#include "checkpoint/file.h"
#include "checkpoint/json.h"

namespace halfweight::gpu {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxInt = std::numeric_limits<int>::max();
constexpr std::string_view kChooseAnother = "; set XDG_CACHE_HOME to a folder that is writable";

/// The Python package keeps converted checkpoints under the same root.
fs::path cache_root() {
  std::string root = environment("XDG_CACHE_HOME");
  if (root.empty()) root = "~/.cache";
  if (root == "~" || root.starts_with("~/")) {
    if (environment("HOME").empty())
      throw Error(text("there is no cache folder, since HOME is not set", kChooseAnother));
    root.replace(0, 1, environment("HOME"));
  }
  return fs::absolute(root) / "halfweight";
}

std::string_view name_of(DType dtype) { return dtype == DType::kBFloat16 ? "bfloat16" : "float16"; }

DType dtype_in(const JsonObject& entry) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    if (name_of(dtype) == entry.get<std::string>("dtype")) return dtype;
  }
  entry.refuse("dtype", "which is not known");
}

Tuning parse(const JsonObject& table) {
  Tuning tuning;
  const JsonObject matrices = table.object("matrices");
  for (const std::string& name : matrices.keys()) {
    const JsonObject entry = matrices.object(name);
    const std::optional codec = format::find_codec(entry.get<std::string>("format"));
    if (!codec) entry.refuse("format", "which is not known");
    const MatrixShape key{.rows = entry.integer("rows", 1, kMaxInt),
                          .columns = entry.integer("columns", 1, kMaxInt),
                          .codec = *codec,
                          .dtype = dtype_in(entry)};
    const int gemv_tokens = entry.integer("gemv_tokens", 0, kMaxGemvTokens);
    tuning.matrices[key] = {gemv_tokens, entry.integer("flat_tokens", gemv_tokens, kMaxInt)};
  }
  const JsonObject attention = table.object("attention");
  for (const std::string& name : attention.keys()) {
    const JsonObject entry = attention.object(name);
    const HeadShape shape{.heads = entry.integer("heads", 1, kMaxInt),
                          .kv_heads = entry.integer("kv_heads", 1, kMaxInt),
                          .head_dim = entry.integer("head_dim", 1, kMaxHeadDim)};
    // Tables of earlier builds have the same setting under the name "wave_items".
    tuning.attention[shape] =
        entry.integer(entry.contains("wave_items") ? "wave_items" : "attention_splits", 1, kMaxAttentionSplits);
  }
  return tuning;
}

std::string fields(const MatrixShape& matrix, const Crossovers& crossovers) {
  return text(R"("rows": )", matrix.rows, R"(, "columns": )", matrix.columns, R"(, "format": )",
              json_string(name_of(matrix.codec)), R"(, "dtype": )", json_string(name_of(matrix.dtype)),
              R"(, "gemv_tokens": )", crossovers.gemv_tokens, R"(, "flat_tokens": )", crossovers.flat_tokens);
}

std::string fields(const HeadShape& shape, int attention_splits) {
  return text(R"("heads": )", shape.heads, R"(, "kv_heads": )", shape.kv_heads, R"(, "head_dim": )", shape.head_dim,
              R"(, "attention_splits": )", attention_splits);
}

template <typename Map>
std::string json_of(const Map& entries) {
  std::string lines;
  for (const auto& [key, value] : entries) {
    lines += text(lines.empty() ? "" : ",", "\n    ", json_string(label(key)), ": {", fields(key, value), "}");
  }
  return text("{", lines, "\n  }");
}

}  // namespace

std::string label(const MatrixShape& matrix) {
  return text(matrix.rows, "x", matrix.columns, " ", name_of(matrix.codec), " ", name_of(matrix.dtype));
}

std::string label(const HeadShape& shape) {
  return text(shape.heads, "/", shape.kv_heads, " heads of ", shape.head_dim);
}

fs::path table_path(const DeviceInfo& device) {
  std::string name = device.name;
  std::ranges::replace_if(name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '-');
  return cache_root() / "tuning" / text(name, "-", device.multiprocessors, "sm-", HALFWEIGHT_VERSION, ".json");
}

Tuning load_tuning(const DeviceInfo& device) {
  try {
    const fs::path path = table_path(device);
    if (fs::file_size(path) > kMaxTableBytes) return {};
    const JsonObject table = JsonObject::read(path);
    const bool current = table.get<std::string>("gpu") == device.name &&
                         table.get<std::int64_t>("multiprocessors") == device.multiprocessors &&
                         table.get<std::string>("version") == HALFWEIGHT_VERSION;
    return current ? parse(table) : Tuning{};
  } catch (const std::runtime_error&) {  // That covers our errors and the file system's.
    return {};
  }
}

void save_tuning(const DeviceInfo& device, Tuning tuning) {
  const fs::path path = table_path(device);
  Tuning earlier = load_tuning(device);
  tuning.matrices.merge(earlier.matrices);
  tuning.attention.merge(earlier.attention);
  const std::string json =
      text("{\n  \"gpu\": ", json_string(device.name), ",\n  \"multiprocessors\": ", device.multiprocessors,
           ",\n  \"version\": ", json_string(HALFWEIGHT_VERSION), ",\n  \"matrices\": ", json_of(tuning.matrices),
           ",\n  \"attention\": ", json_of(tuning.attention), "\n}\n");
  if (json.size() > kMaxTableBytes) throw Error(text("the tuning table ", path, " is full; delete it and tune again"));

  const fs::path partial = text(path.string(), ".", std::random_device()(), ".partial");
  try {
    fs::create_directories(path.parent_path());
    write_new_file(partial, json);
    fs::rename(partial, path);
  } catch (const std::runtime_error&) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw Error(text("cannot write the tuning table ", path, kChooseAnother, " and has room"));
  }
}

}  // namespace halfweight::gpu
