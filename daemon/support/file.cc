#include "daemon/support/file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>

#include "base/unique_fd.h"
#include "daemon/support/error.h"

namespace rdmareg {

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  constexpr size_t kMostBytes = 16 << 20;
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat about {};
  if (!file || fstat(file.get(), &about) != 0) {
    const int error = errno;
    return SystemError(Reason::kInvalid, error, "cannot read " + path);
  }
  // A pipe would be empty at the next reload, which would lift every limit.
  if (!S_ISREG(about.st_mode)) return Error(Reason::kInvalid, "%s: expected a regular file", path);

  std::string text;
  while (text.size() <= kMostBytes) {
    char block[4096];
    const ssize_t size = read(file.get(), block, sizeof block);
    if (size == 0) return text;
    if (size < 0) {
      const int error = errno;
      return SystemError(Reason::kInvalid, error, "cannot read " + path);
    }
    text.append(block, size);
  }
  return Error(Reason::kInvalid, "%s: expected a file of at most 16 MiB", path);
}

absl::Status ReplaceFile(const std::string& path, std::string_view contents) {
  const auto failure = [&path] {
    const int error = errno;
    return SystemError(Reason::kUnavailable, error, "cannot write " + path);
  };
  const std::string draft = path + ".new";
  const UniqueFd file(
      open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file) return failure();
  while (!contents.empty()) {
    const ssize_t written = write(file.get(), contents.data(), contents.size());
    if (written < 0) return failure();
    contents.remove_prefix(written);
  }
  if (fsync(file.get()) != 0 || std::rename(draft.c_str(), path.c_str()) != 0) return failure();
  return absl::OkStatus();
}

}  // namespace rdmareg
