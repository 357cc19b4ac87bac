#include "halfweight/pack.h"

#include <set>

#include "base/clock.h"
#include "base/text.h"
#include "checkpoint/checkpoint_writer.h"
#include "checkpoint/encodings/bitmask.h"
#include "model/expert_layouts.h"
#include "pack/compress.h"

namespace halfweight {
namespace {

// Every matrix is read into the same buffer, since faulting in fresh memory costs more than reading a cached file.
std::span<const std::byte> read_whole(const Checkpoint& checkpoint, const TensorInfo& tensor,
                                      std::vector<std::byte>& buffer) {
  if (std::ssize(buffer) < tensor.bytes()) buffer = std::vector<std::byte>(tensor.bytes());
  const std::span<std::byte> bytes = std::span(buffer).first(tensor.bytes());
  checkpoint.read_stored(tensor.name, 0, bytes);
  return bytes;
}

// The linear modules that stay as they are, including those outside the language model, such as an image encoder's.
std::set<std::string> dense_modules(const CheckpointModel& source, const Packing& packing) {
  std::set<std::string> modules = {"lm_head"};  // A tied head has no tensor of its own.
  for (std::string& module : unplanned_modules(source)) modules.insert(std::move(module));
  for (const PlannedTensor& tensor : tensors_of(source.model.plan)) {
    const bool is_linear = tensor.role == TensorRole::kBlockMatrix || tensor.role == TensorRole::kOuterMatrix;
    if (is_linear && tensor.shape.size() == 2 && !packing.parts.contains(tensor.name)) {
      modules.insert(module_of(tensor.name));
    }
  }
  return modules;
}

// The `quantization_config` that tells compressed-tensors which linear modules are packed.
std::string packing_config(const std::set<std::string>& dense_modules, double sparsity) {
  std::string ignore;
  for (const std::string& name : dense_modules) ignore += text(ignore.empty() ? "" : ",", json_string(name));
  return text(R"({"quant_method":"compressed-tensors","sparsity_config":{"format":")", kBitmaskFormat,
              R"(","sparsity_structure":"unstructured","targets":["Linear"],"ignore":[)", ignore,
              R"(],"global_sparsity":)", sparsity, "}}");
}

// A file's header gives the size of each tensor, so the zeros are counted before anything is written.
Packing plan_packing(const CheckpointModel& source, const PackOptions& options, PackReport& report,
                     const Progress& progress) {
  const Checkpoint& checkpoint = *source.checkpoint;
  Packing packing{.stops_transformers = true};
  std::int64_t weights = 0;
  std::int64_t zeros = 0;
  std::int64_t stored_zeros = 0;
  std::vector<std::byte> buffer;
  const std::vector<PlannedTensor> planned = tensors_of(source.model.plan);
  for (std::int64_t done = 0; const PlannedTensor& tensor : planned) {
    if (progress) progress("Counting zeros", ++done, std::ssize(planned));
    if (tensor.role != TensorRole::kBlockMatrix) continue;
    const TensorInfo& matrix = checkpoint.info(tensor.name);
    const ZeroCounts counts = count_zeros(matrix, read_whole(checkpoint, matrix, buffer));
    const std::int64_t dropped = counts.positive + (options.drop_negative_zeros ? counts.negative : 0);
    weights += matrix.elements();
    zeros += counts.positive + counts.negative;
    stored_zeros += counts.positive + counts.negative - dropped;

    std::vector<TensorInfo> parts = bitmask_parts(matrix, matrix.elements() - dropped);
    std::int64_t bytes = 0;
    for (const TensorInfo& part : parts) bytes += part.bytes();
    if (bytes >= matrix.bytes()) continue;
    packing.parts[matrix.name] = std::move(parts);
    ++report.matrices;
    report.dense_bytes += matrix.bytes();
    report.packed_bytes += bytes;
  }

  const double sparsity = static_cast<double>(zeros) / static_cast<double>(weights);
  if (packing.parts.empty()) {
    throw Error(text("packing would make no matrix of ", checkpoint.folder(), " smaller, with ", std::fixed,
                     std::setprecision(1), 100 * sparsity, "% zeros",
                     stored_zeros > zeros / 4 ? ", many of them -0.0; use --drop-negative-zeros" : "; prune it first"));
  }
  if (stored_zeros > weights / 1000) {
    report.notices.push_back(text(stored_zeros,
                                  " zeros are -0.0 and take room, so that unpacking restores their sign; ",
                                  "--drop-negative-zeros packs them as 0.0"));
  }
  packing.config = packing_config(dense_modules(source, packing), sparsity);
  return packing;
}

void write_packed(const TensorInfo& matrix, const CompressedMatrix& packed, std::span<const TensorInfo> parts,
                  CheckpointWriter& writer) {
  writer.write(parts[0].name, std::as_bytes(std::span(matrix.shape)));
  writer.write(parts[1].name, packed.values);
  writer.write(parts[2].name, packed.mask);
  writer.write(parts[3].name, std::as_bytes(std::span(packed.row_offsets)));
}

// `packed` lists the matrices to pack, and `moves` those that get another place. Returns the size of the weight files.
std::int64_t write_folder(const Checkpoint& checkpoint, const std::filesystem::path& output, const Packing& packed,
                          const PackOptions& options, std::span<const MovedPart> moves, const Progress& progress) {
  Packing packing = packed;
  list_moves(moves, packing);
  CheckpointWriter writer(checkpoint, output, {}, packing);
  writer.copy_card();
  const std::vector<const TensorInfo*> tensors = checkpoint.tensors();
  std::int64_t total = 0;
  for (const TensorInfo* tensor : tensors) total += tensor->bytes();
  std::int64_t done = 0;
  const auto advance = [&](const TensorInfo& tensor) {
    done += tensor.bytes();
    if (progress) progress("Writing tensors", done, total);
  };

  std::vector<std::byte> buffer;
  for (const TensorInfo* tensor : tensors) {
    if (const auto parts = packed.parts.find(tensor->name); parts != packed.parts.end()) {
      write_packed(*tensor, compress(*tensor, read_whole(checkpoint, *tensor, buffer), options), parts->second, writer);
    } else if (packing.parts.contains(tensor->name)) {
      continue;
    } else {
      writer.copy(*tensor);
    }
    advance(*tensor);
  }
  write_moves(moves, checkpoint, writer, advance);
  return writer.publish();
}

// Puts experts that were written one by one back where transformers looks for them.
std::vector<MovedPart> moves_for_transformers(const std::filesystem::path& model) {
  if (!has_foreign_experts(read_config(model))) return {};
  ExpertMoves moves = moves_to_published_experts(open_checkpoint(model, DType::kAuto));
  moves.weights.insert(moves.weights.end(), moves.routers_and_biases.begin(), moves.routers_and_biases.end());
  return std::move(moves.weights);
}

}  // namespace

PackReport pack(const std::filesystem::path& model, const std::filesystem::path& output, const PackOptions& options,
                const Progress& progress) {
  const Clock::time_point start = Clock::now();
  const CheckpointModel source = open_checkpoint(model, DType::kAuto);
  source.checkpoint->require_unquantized("pack");
  refuse_existing(output);
  PackReport report;
  const Packing packing = plan_packing(source, options, report, progress);
  report.bytes = write_folder(*source.checkpoint, output, packing, options, {}, progress);
  report.seconds = seconds_since(start);
  return report;
}

PackReport unpack(const std::filesystem::path& model, const std::filesystem::path& output, const Progress& progress) {
  const Clock::time_point start = Clock::now();
  const std::vector<MovedPart> moves = moves_for_transformers(model);
  const Checkpoint checkpoint(model);
  PackReport report{.packed_bytes = checkpoint.encoded_bytes()};
  for (const TensorInfo* tensor : checkpoint.tensors()) {
    if (!checkpoint.is_encoded(tensor->name)) continue;
    ++report.matrices;
    report.dense_bytes += tensor->bytes();
  }
  if (report.matrices == 0)
    report.notices.emplace_back("the model has no packed tensor, so the output is a plain copy");
  if (checkpoint.is_quantized()) {
    report.notices.emplace_back(
        "the model is quantized, so the output holds its dequantized weights, which are "
        "larger but no more accurate");
  }
  report.bytes = write_folder(checkpoint, output, {}, {}, moves, progress);
  report.seconds = seconds_since(start);
  return report;
}

}  // namespace halfweight
