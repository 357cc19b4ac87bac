#include "checkpoint/json.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/file.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

using Json = nlohmann::json;

constexpr std::size_t kMaxShownLength = 120;
constexpr std::string_view kCorrectIt = "; correct the file or download the model again";

std::string ascii(const Json& value) { return value.dump(-1, ' ', true, Json::error_handler_t::replace); }

std::string shortened(std::string line) {
  if (line.size() > kMaxShownLength) line.replace(kMaxShownLength, std::string::npos, "...");
  return line;
}

bool nests_within(const Json& value, int depth) {
  if (!value.is_structured()) return true;
  return depth > 0 && std::ranges::all_of(value, [depth](const Json& item) { return nests_within(item, depth - 1); });
}

// Each `decode` fills `out` and returns null, or on failure returns a description of the value that it expected.

const char* decode(const Json& value, bool& out) {
  if (!value.is_boolean()) return "true or false";
  out = value.get<bool>();
  return nullptr;
}

const char* decode(const Json& value, double& out) {
  if (!value.is_number()) return "a number";
  out = value.get<double>();
  return nullptr;
}

// 4096.0 counts as whole. Below 2^53, a double holds every whole number exactly.
const char* decode(const Json& value, std::int64_t& out) {
  double number = 0;
  if (decode(value, number) != nullptr || number != std::floor(number)) return "a whole number";
  if (std::abs(number) >= 0x1p53) return "a number below 2^53";
  out = static_cast<std::int64_t>(number);
  return nullptr;
}

const char* decode(const Json& value, std::string& out) {
  if (!value.is_string()) return "a string";
  out = value.get<std::string>();
  return nullptr;
}

template <typename T>
const char* decode(const Json& value, std::vector<T>& out) {
  if (!value.is_array()) return decode(value, out.emplace_back());
  for (const Json& item : value) {
    if (const char* expected = decode(item, out.emplace_back())) return expected;
  }
  return nullptr;
}

}  // namespace

struct JsonObject::Node {
  /// Points into the document, and keeps all of it alive.
  std::shared_ptr<const Json> value;
  std::string origin;
  /// The keys that lead here, each followed by a dot.
  std::string prefix;
  std::shared_ptr<const Json> defaults;

  [[nodiscard]] const std::shared_ptr<const Json>& holder(const std::string& key) const {
    return defaults && !value->contains(key) ? defaults : value;
  }
  [[nodiscard]] const Json* member(const std::string& key) const {
    const Json& object = *holder(key);
    const auto found = object.find(key);
    return found == object.end() || found->is_null() ? nullptr : &*found;
  }
};

JsonObject JsonObject::parse(std::string_view json, std::string origin) {
  if (std::ssize(json) > kMaxJsonBytes) {
    throw Error(text(origin, " is larger than the limit of ", size_text(kMaxJsonBytes), kCorrectIt));
  }
  auto document = std::make_shared<Json>();
  try {
    *document = Json::parse(json);
  } catch (const Json::parse_error& error) {
    throw Error(text(origin, " is not valid UTF-8 JSON at byte ", error.byte, kCorrectIt));
  } catch (const Json::out_of_range&) {
    throw Error(text(origin, " holds a number that is too large", kCorrectIt));
  }
  if (!document->is_object()) throw Error(text(origin, " does not hold a JSON object", kCorrectIt));
  if (!nests_within(*document, kMaxJsonDepth)) {
    throw Error(text(origin, " nests deeper than the limit of ", kMaxJsonDepth, " levels", kCorrectIt));
  }
  return JsonObject(std::make_shared<Node>(Node{.value = std::move(document), .origin = std::move(origin)}));
}

JsonObject JsonObject::read(const std::filesystem::path& path) {
  const InputFile file(path);
  return parse(file.characters(0, std::min(file.size(), kMaxJsonBytes + 1)), text(path));
}

JsonObject JsonObject::with_defaults(std::string_view defaults) const {
  auto merged = std::make_shared<Json>(Json::parse(defaults));
  if (node_->defaults) merged->update(*node_->defaults);
  return JsonObject(std::make_shared<Node>(Node{node_->value, node_->origin, node_->prefix, std::move(merged)}));
}

bool JsonObject::has_default(const std::string& key) const { return node_->defaults && node_->defaults->contains(key); }

bool JsonObject::contains(const std::string& key) const { return node_->value->contains(key); }

bool JsonObject::is_set(const std::string& key) const {
  const Json* value = node_->member(key);
  return value != nullptr && !value->empty() && !(value->is_boolean() && !value->get<bool>());
}

bool JsonObject::is_string(const std::string& key) const {
  const Json* value = node_->member(key);
  return value != nullptr && value->is_string();
}

std::vector<std::string> JsonObject::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : node_->value->items()) keys.push_back(item.key());
  return keys;
}

JsonObject JsonObject::object(const std::string& key) const {
  const Json* value = node_->member(key);
  if (value != nullptr && !value->is_object()) refuse(key, text("where an object belongs", kCorrectIt));
  return JsonObject(std::make_shared<Node>(Node{
      .value = value != nullptr ? std::shared_ptr<const Json>(node_->holder(key), value)
                                : std::make_shared<const Json>(Json::value_t::object),
      .origin = node_->origin,
      .prefix = node_->prefix + key + ".",
  }));
}

template <typename T>
std::optional<T> JsonObject::find(const std::string& key) const {
  const Json* value = node_->member(key);
  if (value == nullptr) return std::nullopt;
  T out{};
  if (const char* expected = decode(*value, out)) refuse(key, text("where ", expected, " belongs", kCorrectIt));
  return out;
}

template std::optional<bool> JsonObject::find(const std::string&) const;
template std::optional<std::int64_t> JsonObject::find(const std::string&) const;
template std::optional<double> JsonObject::find(const std::string&) const;
template std::optional<std::string> JsonObject::find(const std::string&) const;
template std::optional<std::vector<std::int64_t>> JsonObject::find(const std::string&) const;
template std::optional<std::vector<double>> JsonObject::find(const std::string&) const;
template std::optional<std::vector<std::string>> JsonObject::find(const std::string&) const;

int JsonObject::integer(const std::string& key, int least, int most, std::optional<int> fallback) const {
  const std::int64_t value = fallback ? find<std::int64_t>(key).value_or(*fallback) : get<std::int64_t>(key);
  if (value < least || value > most) refuse(key, text("but halfweight takes ", least, " to ", most));
  return static_cast<int>(value);
}

double JsonObject::positive(const std::string& key, std::optional<double> fallback) const {
  using Limits = std::numeric_limits<float>;
  const double value = fallback ? find<double>(key).value_or(*fallback) : get<double>(key);
  if (value < Limits::min() || value > Limits::max()) {
    refuse(key, text("but it must be above zero and within the range of float32", kCorrectIt));
  }
  return value;
}

std::string JsonObject::patched(const JsonObject& patch) const {
  Json result = *node_->value;
  result.merge_patch(*patch.node_->value);
  return result.dump(2) + "\n";
}

void JsonObject::refuse(const std::string& key, std::string_view problem) const {
  std::string value = contains(key) ? shortened(ascii(node_->value->at(key))) : "missing";
  if (!contains(key) && node_->member(key) != nullptr) value += " and so " + shortened(ascii(*node_->member(key)));
  throw Error(text(node_->origin, ": ", shown(node_->prefix + key), " is ", value, ", ", problem));
}

std::string json_string(std::string_view value) { return ascii(Json(value)); }

std::string shown(std::string_view name) { return shortened(json_string(name)); }

}  // namespace halfweight
