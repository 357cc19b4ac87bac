#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

constexpr std::string_view kLfsPointer = "version https://git-lfs";
constexpr std::int64_t kLargeWrite = 1 << 22;

std::string reason(int error) { return std::generic_category().message(error); }

std::pair<std::int64_t, std::int64_t> modified(const struct stat& status) {
  return {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

}  // namespace

bool is_listed(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {  // Opening a pipe must not wait.
  if (descriptor_.get() < 0) {
    const int error = errno;
    throw Error(text("cannot open ", path_, ": ", reason(error), error == ENOENT ? kDownloadAgain : "",
                     error == EMFILE ? "; raise the limit with `ulimit -n`" : ""));
  }
  struct stat status{};
  if (fstat(descriptor_.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
    throw Error(text(path_, " is not a regular file", kDownloadAgain));
  }
  size_ = status.st_size;
  modified_ = modified(status);

  if (characters(0, std::min(size_, std::ssize(kLfsPointer))) == kLfsPointer) {
    throw Error(text(path_, " is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"));
  }
}

void InputFile::read(std::int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_.get(), out.data(), out.size(), offset);
    const int error = errno;
    if (count < 0 && error == EINTR) continue;
    if (count < 0) throw Error(text("cannot read ", path_, ": ", reason(error), kDownloadAgain));
    if (count == 0) break;
    offset += count;
    out = out.subspan(count);
  }
  // A file that is overwritten can grow back between two reads, which would then mix two models.
  struct stat status{};
  if (!out.empty() || fstat(descriptor_.get(), &status) != 0 || modified(status) != modified_) {
    throw Error(text(path_, " was cut short or changed while it was read; try again once nothing writes to it"));
  }
}

std::string InputFile::characters(std::int64_t offset, std::int64_t count) const {
  std::string range(count, '\0');
  read(offset, std::as_writable_bytes(std::span(range)));
  return range;
}

NewFile::NewFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_.get() < 0) fail();
}

void NewFile::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  const std::int64_t start = offset;
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_.get(), bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail();
    offset += written;
    bytes = bytes.subspan(written);
  }
  // Start writeback of a large piece now, so that `sync` has little left to wait for. `sync` reports any failure.
  if (offset - start >= kLargeWrite) sync_file_range(descriptor_.get(), start, offset - start, SYNC_FILE_RANGE_WRITE);
}

void NewFile::sync() const {
  if (fsync(descriptor_.get()) != 0) fail();
}

void NewFile::fail() const {
  const int error = errno;
  throw Error(
      text("cannot write ", path_, ": ", reason(error), "; choose an output folder that is writable and has room"));
}

void write_new_file(const std::filesystem::path& path, std::string_view contents) {
  const NewFile file(path);
  file.write(0, std::as_bytes(std::span(contents)));
  file.sync();
}

}  // namespace halfweight
