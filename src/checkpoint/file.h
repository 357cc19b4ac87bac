// Files as the operating system gives them. Every failure is an `Error` that names the path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace halfweight {

/// The remedy for a damaged file, as the end of a message.
inline constexpr std::string_view kDownloadAgain = "; download or copy the model again";

/// A regular file, mapped for reading. A Git LFS pointer is refused, since it only stands for the file.
class MappedFile {
 public:
  explicit MappedFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const { return static_cast<std::int64_t>(data_.get_deleter().size); }

  /// Maps the pages of a range within the file in one system call, which is much cheaper than a fault for each, and
  /// turns a failed read into an `Error` in place of a signal.
  [[nodiscard]] std::span<const std::byte> bytes(std::int64_t offset, std::int64_t count) const;
  [[nodiscard]] std::string_view characters(std::int64_t offset, std::int64_t count) const;
  /// Takes the pages that were read out of this process's resident memory. They can be read again.
  void release_pages() const;

 private:
  struct Unmap {
    std::size_t size;
    void operator()(std::byte* data) const;
  };
  std::filesystem::path path_;
  std::unique_ptr<std::byte, Unmap> data_;
};

/// A file that did not exist before.
class NewFile {
 public:
  explicit NewFile(std::filesystem::path path);
  NewFile(const NewFile&) = delete;
  NewFile(NewFile&&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  NewFile& operator=(NewFile&&) = delete;
  ~NewFile();

  void write(std::int64_t offset, std::span<const std::byte> bytes) const;
  /// Returns once the contents are on the disk.
  void sync() const;

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  int descriptor_;
};

/// Writes a whole new file through to the disk.
void write_new_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace halfweight
