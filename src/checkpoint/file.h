// Files as the operating system gives them. Every failure is an `Error` that names the path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace halfweight {

inline constexpr const char* kConfigName = "config.json";

/// The remedies for a damaged file, and for tensors that disagree with the config, as the ends of messages.
inline constexpr std::string_view kDownloadAgain = "; download or copy the model again";
inline constexpr std::string_view kCheckConfig = "; check that config.json belongs to these weights";

/// Whether the path exists. A dangling link counts, so that the error on opening it names the missing file.
bool is_listed(const std::filesystem::path& path);

/// Owns a file descriptor, or the -1 of an `open` that failed.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(const Descriptor&) = delete;
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

/// A regular file, open for reading. A Git LFS pointer in place of the real contents is refused.
///
/// It is read by system calls and never mapped: touching a mapped page of a file that was cut short meanwhile would
/// end the process with SIGBUS.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// The file's size when it was opened.
  [[nodiscard]] std::int64_t size() const { return size_; }

  /// Fills `out` from a range within the file. Refuses a file that changed since it was opened. Thread-safe.
  void read(std::int64_t offset, std::span<std::byte> out) const;
  [[nodiscard]] std::string characters(std::int64_t offset, std::int64_t count) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  std::int64_t size_ = 0;
  /// The modification time when the file was opened, in seconds and nanoseconds.
  std::pair<std::int64_t, std::int64_t> modified_;
};

/// Creates a file for writing, and fails if it already exists.
class NewFile {
 public:
  explicit NewFile(std::filesystem::path path);

  void write(std::int64_t offset, std::span<const std::byte> bytes) const;
  /// Returns once the contents are on the disk.
  void sync() const;

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  Descriptor descriptor_;
};

/// Writes a whole new file through to the disk.
void write_new_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace halfweight
