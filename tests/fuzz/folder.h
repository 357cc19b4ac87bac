// A model folder, described by one JSON object with a member for each file. A JSON file holds its member as it is.
// A safetensors file is described by its header, in which what follows from the rest may be left out:
//
//   "data_offsets"    follow from the types and shapes;
//   "values"          of a tensor are integers, repeated to fill it, whose low bytes are stored; by default zeros;
//   "$plan": DTYPE    adds each tensor that the config calls for, unless the header has it, if only as null;
//   "$strip": N       takes N characters off the start of those tensors' names.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "checkpoint/checkpoint.h"
#include "fuzz/libfuzzer.h"
#include "fuzz/readers.h"
#include "model/families/families.h"
#include "support/temp_folder.h"

namespace halfweight::fuzz {

using Json = nlohmann::json;

/// Larger tensors get no data, and larger models no tensors, so that an input runs in milliseconds.
inline constexpr double kMaxTensorBytes = 1 << 14;
inline constexpr std::size_t kMaxPlannedLayers = 3;
inline constexpr int kMaxPlannedExperts = 8;

inline std::string dump(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

/// Returns the member if it exists and has the fallback's type, or else the fallback.
inline Json member(const Json& object, const char* key, const Json& fallback) {
  return object.contains(key) && object[key].type() == fallback.type() ? object[key] : fallback;
}

inline std::string data_of(const Json& entry) {
  const int width = find_element_type(member(entry, "dtype", "").get<std::string>()).value_or(kStoredFloat16).bytes;
  double bytes = width;
  for (const Json& size : member(entry, "shape", Json::array()))
    bytes *= size.is_number_unsigned() ? size.get<double>() : 0;
  std::string data(bytes <= kMaxTensorBytes ? static_cast<std::size_t>(bytes) : 0, '\0');
  const Json values = member(entry, "values", Json::array());
  for (std::size_t i = 0; !values.empty() && i < data.size() / width; ++i) {
    const Json& value = values[i % values.size()];
    const std::uint64_t bits = value.is_number_integer() ? value.get<std::uint64_t>() : 0;
    std::copy_n(reinterpret_cast<const char*>(&bits), width, &data[i * width]);
  }
  return data;
}

inline void add_planned(const Json& config, Json& header) {
  const Json dtype = member(header, "$plan", "");
  const auto strip = member(header, "$strip", 0U).get<std::size_t>();
  header.erase("$strip");
  if (header.erase("$plan") == 0) return;
  is_accepted([&] {
    const Decoder decoder = describe_decoder(JsonObject::parse(dump(config), kConfigName));
    if (decoder.layers.size() > kMaxPlannedLayers || decoder.mixture.experts > kMaxPlannedExperts) return;
    for (const PlannedTensor& tensor : tensors_of(make_plan(decoder, DType::kBFloat16))) {
      const std::vector<std::uint64_t> shape(tensor.shape.begin(), tensor.shape.end());
      header.emplace(tensor.name.substr(std::min(strip, tensor.name.size())), Json{{"dtype", dtype}, {"shape", shape}});
    }
  });
}

inline std::string safetensors_of(const Json& description) {
  Json header = Json::object();
  std::string data;
  for (const auto& [name, entry] : description.items()) {
    if (entry.is_null()) continue;
    header[name] = entry;
    if (!entry.is_object() || name == "__metadata__") continue;
    const std::size_t start = data.size();
    data += data_of(entry);
    header[name].emplace("data_offsets", Json::array({start, data.size()}));
  }
  return with_length(dump(header)) + data;
}

/// Only the names listed here become files, so no input writes outside `folder`.
inline void write_folder(const Json& description, const std::filesystem::path& folder) {
  for (const std::string name : {kConfigName, kGenerationConfigName, kGptqConfigName, kIndexName, kWeightsName,
                                 "1.safetensors", "2.safetensors"}) {
    std::filesystem::remove(folder / name);
    if (!description.contains(name)) continue;
    Json file = description[name];
    const bool holds_tensors = name.ends_with(".safetensors") && file.is_object();
    if (holds_tensors) add_planned(member(description, kConfigName, Json::object()), file);
    test::write_file(folder / name, holds_tensors ? safetensors_of(file) : dump(file));
  }
}

}  // namespace halfweight::fuzz
