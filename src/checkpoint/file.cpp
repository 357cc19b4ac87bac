#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/mman.h>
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

}  // namespace

void MappedFile::Unmap::operator()(std::byte* data) const { munmap(data, size); }

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)), data_(nullptr, Unmap{0}) {
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // Opening a pipe must not wait.
  if (descriptor < 0) {
    const int error = errno;
    throw Error(text("cannot open ", path_, ": ", reason(error), error == ENOENT ? kDownloadAgain : ""));
  }
  struct stat status{};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  const auto length = static_cast<std::size_t>(regular ? status.st_size : 0);
  void* data = length > 0 ? mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor, 0) : nullptr;
  const int error = errno;
  close(descriptor);
  if (!regular) throw Error(text(path_, " is not a regular file", kDownloadAgain));
  if (data == MAP_FAILED) throw Error(text("cannot map ", path_, " into memory: ", reason(error)));
  data_ = {static_cast<std::byte*>(data), Unmap{length}};

  if (characters(0, std::min(size(), std::ssize(kLfsPointer))) == kLfsPointer) {
    throw Error(text(path_, " is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"));
  }
}

std::span<const std::byte> MappedFile::bytes(std::int64_t offset, std::int64_t count) const {
  if (count == 0) return {};
#ifdef MADV_POPULATE_READ
  static const std::int64_t page_size = sysconf(_SC_PAGESIZE);
  const std::int64_t slack = offset % page_size;
  // Any other failure, such as a kernel older than 5.14, leaves the pages to ordinary faults.
  if (madvise(data_.get() + offset - slack, count + slack, MADV_POPULATE_READ) != 0 && errno == EFAULT) {
    throw Error(text("cannot read ", path_, ": it was cut short while in use, or its disk failed", kDownloadAgain));
  }
#endif
  return {data_.get() + offset, static_cast<std::size_t>(count)};
}

std::string_view MappedFile::characters(std::int64_t offset, std::int64_t count) const {
  const std::span<const std::byte> range = bytes(offset, count);
  return {reinterpret_cast<const char*>(range.data()), range.size()};
}

void MappedFile::release_pages() const {
  if (data_) madvise(data_.get(), size(), MADV_DONTNEED);
}

NewFile::NewFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail();
}

NewFile::~NewFile() { close(descriptor_); }

void NewFile::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  const std::int64_t start = offset;
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail();
    offset += written;
    bytes = bytes.subspan(written);
  }
  // The disk starts on a large piece at once, so that `sync` has little to wait for, and reports any failure.
  if (offset - start >= kLargeWrite) sync_file_range(descriptor_, start, offset - start, SYNC_FILE_RANGE_WRITE);
}

void NewFile::sync() const {
  if (fsync(descriptor_) != 0) fail();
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
