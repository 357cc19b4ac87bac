#include "compress/self_calibration.h"

#include <algorithm>
#include <map>
#include <random>

#include "base/text.h"
#include "compress/calibration_size.h"

namespace halfweight {
namespace {

constexpr int kMostWindowsAtOnce = 128;

// Vocabularies list bytes and control tokens first and then words by falling frequency, so this range is common words.
constexpr int kFirstOpening = 512;
constexpr int kEndOpenings = 16384;

class Writer {
 public:
  Writer(Engine& engine, const Model& model, const CalibrationOptions& options, int samples, int window)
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
    if (output.finish_reason == FinishReason::kError) throw Error("the model cannot write text: " + output.error);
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

// Only writing text needs the whole model. So if memory is too small, the remedy is a calibration file.
Engine load_whole_model(const std::filesystem::path& folder, const EngineOptions& options, int token_count,
                        const Progress& progress) {
  try {
    return Engine(folder, options, token_count, progress);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(text("the model cannot write its own calibration text: ", error.cause(),
                           "; give --calibration FILE, with which only one block is loaded at a time"));
  }
}

}  // namespace

Windows write_windows(Engine& engine, const Model& model, const CalibrationOptions& options, int samples, int window,
                      const Progress& progress) {
  return Writer(engine, model, options, samples, window).write(progress);
}

Windows write_calibration(const std::filesystem::path& folder, const Model& model, Device device,
                          const CalibrationOptions& options, const Progress& progress) {
  const CalibrationSize size = written_calibration_size(model, device, options);
  check_calibration_size(std::int64_t{size.samples} * size.window, model, device);
  if (options.write) return options.write(size.samples, size.window);

  const EngineOptions engine_options{.device = device,
                                     .dtype = model.plan.dtype,
                                     .max_model_len = size.window,
                                     .max_num_seqs = std::min(size.samples, kMostWindowsAtOnce)};
  Engine engine = load_whole_model(folder, engine_options, options.token_count, progress);
  return write_windows(engine, model, options, size.samples, size.window, progress);
}

}  // namespace halfweight
