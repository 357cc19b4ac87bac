#include "prune/self_calibration.h"

#include <algorithm>
#include <map>
#include <random>

#include "base/text.h"
#include "halfweight/engine.h"

namespace halfweight {
namespace {

constexpr int kCpuSamples = 16;
constexpr int kCpuWindow = 256;
constexpr int kGpuSamples = 128;
constexpr int kGpuWindow = 512;

// Vocabularies list bytes and control tokens first and then words by falling frequency, so this range is common words.
constexpr int kFirstOpening = 512;
constexpr int kEndOpenings = 16384;

class Writer {
 public:
  Writer(Engine& engine, const Model& model, const PruneOptions& options, int samples, int window)
      : engine_(&engine), start_(options.prompt_start), window_(window), windows_(samples) {
    if (start_.empty() && model.bos_token_id) start_ = {*model.bos_token_id};
    const int known = options.token_count > 0 ? options.token_count : model.plan.vocab_size;
    end_opening_ = std::min({known, model.plan.vocab_size, kEndOpenings});
    first_opening_ = end_opening_ > 2 * kFirstOpening ? kFirstOpening : 0;
    // A generator for each window makes its text independent of the order in which the engine finishes documents.
    std::mt19937_64 seeds(options.seed);
    for (int i = 0; i < samples; ++i) randoms_.emplace_back(seeds() >> 32U);
  }

  Windows write(const Progress& progress) {
    const std::int64_t total = std::ssize(windows_) * window_;
    for (std::size_t i = 0; i < windows_.size(); ++i) open_document(i);
    while (engine_->busy()) {
      for (const Output& output : engine_->step()) receive(output);
      if (progress) progress("Writing calibration text", written_, total);
    }
    return std::move(windows_);
  }

 private:
  [[nodiscard]] int room(std::size_t index) const { return window_ - static_cast<int>(windows_[index].size()); }

  void append(std::size_t index, std::span<const Token> tokens) {
    tokens = tokens.first(std::min<std::size_t>(tokens.size(), room(index)));
    windows_[index].insert(windows_[index].end(), tokens.begin(), tokens.end());
    written_ += std::ssize(tokens);
  }

  void open_document(std::size_t index) {
    std::minstd_rand& random = randoms_[index];
    std::vector<Token> prompt = start_;
    prompt.push_back(first_opening_ + static_cast<Token>(random() % (end_opening_ - first_opening_)));
    append(index, prompt);
    if (room(index) == 0) return;
    window_of_[engine_->add(prompt, {.max_tokens = room(index), .temperature = 1, .seed = random()})] = index;
  }

  void receive(const Output& output) {
    if (output.finish_reason == FinishReason::kError) throw Error("cannot write calibration text: " + output.error);
    const std::size_t index = window_of_.at(output.request);
    append(index, output.tokens);
    if (output.finish_reason == FinishReason::kNone) return;
    window_of_.erase(output.request);
    open_document(index);
  }

  Engine* engine_;
  std::vector<Token> start_;
  int window_;
  Windows windows_;
  Token first_opening_ = 0;
  Token end_opening_ = 0;
  std::vector<std::minstd_rand> randoms_;
  std::map<RequestId, std::size_t> window_of_;
  std::int64_t written_ = 0;
};

}  // namespace

Windows write_calibration(const std::filesystem::path& folder, const Model& model, Device device,
                          const PruneOptions& options, const Progress& progress) {
  const bool on_gpu = device == Device::kCuda;
  const int samples = options.samples != 0 ? options.samples : (on_gpu ? kGpuSamples : kCpuSamples);
  const int window =
      options.window != 0 ? options.window : std::min(on_gpu ? kGpuWindow : kCpuWindow, model.max_positions);
  if (samples < 1) throw InvalidArgument(text("samples is ", samples, "; give at least 1, or 0 to suit the device"));
  if (window < 2 || window > model.max_positions) {
    throw InvalidArgument(text("window is ", window, "; give from 2 to the model's context of ", model.max_positions,
                               " tokens, or 0 to suit the device"));
  }
  check_calibration_size(std::int64_t{samples} * window, model);

  const EngineOptions engine_options{.device = device,
                                     .dtype = model.plan.dtype,
                                     .max_model_len = window,
                                     .max_num_seqs = std::min(samples, kGpuSamples)};
  Engine engine(folder, engine_options, options.token_count, progress);
  return Writer(engine, model, options, samples, window).write(progress);
}

}  // namespace halfweight
