// What the fuzzers run. A reader may accept its input or throw an `Error` of one short, printable line. Any other
// exception, and any result that breaks an invariant, ends the program.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

namespace halfweight::fuzz {

/// Whether `action` returned without throwing an `Error`.
bool is_accepted(const std::function<void()>& action);

/// Asks for every member as every type.
void read_json(std::string_view text);
/// Reads every tensor in every way, and compares the results.
void read_checkpoint(const std::filesystem::path& folder);
/// Opens the model, and reads every weight that its plan names.
void read_model(const std::filesystem::path& folder);

}  // namespace halfweight::fuzz
