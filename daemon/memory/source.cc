#include "daemon/memory/source.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cerrno>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

constexpr char kRemedy[] =
    "send a dma-buf, or a memfd made with MFD_ALLOW_SEALING and sealed with F_SEAL_SHRINK";

const char* KindOfFile(mode_t mode) {
  if (S_ISFIFO(mode)) return "a pipe";
  if (S_ISSOCK(mode)) return "a socket";
  if (S_ISDIR(mode)) return "a directory";
  if (S_ISCHR(mode) || S_ISBLK(mode)) return "a device node";
  return S_ISREG(mode) ? "an ordinary file" : "not memory";
}

}  // namespace

absl::StatusOr<Source> Examine(int fd) {
  // The seals come before the size, or the file could shrink between the two.
  const int seals = fcntl(fd, F_GET_SEALS);
  const int flags = fcntl(fd, F_GETFL);
  struct stat file {};
  struct statfs file_system {};
  if (flags < 0 || fstat(fd, &file) != 0 || fstatfs(fd, &file_system) != 0) {
    const int error = errno;
    return SystemError(Reason::kDescriptor, error, "cannot examine the descriptor");
  }

  const bool dmabuf = file_system.f_type == DMA_BUF_MAGIC;
  // A memfd is the only kind of file that takes seals and has no name.
  const bool memfd = seals >= 0 && file.st_nlink == 0;
  if (!dmabuf && !memfd) {
    return Error(Reason::kDescriptor, "the descriptor is %s; %s", KindOfFile(file.st_mode),
                 kRemedy);
  }
  if (memfd && (seals & F_SEAL_SHRINK) == 0) {
    return Error(Reason::kDescriptor, "the memfd is not sealed against shrinking; %s", kRemedy);
  }
  if ((flags & O_PATH) != 0 || ((flags & O_ACCMODE) != O_RDONLY && (flags & O_ACCMODE) != O_RDWR)) {
    return Error(Reason::kDenied, "the descriptor is not open for reading; send one that is");
  }

  // The kernel ignores a dma-buf descriptor's access mode when it registers, so this is the check.
  const bool write_sealed = memfd && (seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)) != 0;
  return Source{.fd = fd,
                .kind = dmabuf ? BufferKind::kDmaBuf : BufferKind::kMemfd,
                .id = {file.st_dev, file.st_ino},
                .size = static_cast<uint64_t>(file.st_size),
                .page_size = static_cast<uint64_t>(file_system.f_bsize),
                .writable = (flags & O_ACCMODE) == O_RDWR && !write_sealed};
}

absl::Status CheckRange(const Source& source, uint64_t offset, uint64_t length) {
  if (length == 0) return Error(Reason::kRange, "the length is 0; register at least one byte");
  if (offset + length < offset) {
    return Error(Reason::kRange, "offset %d plus length %d overflows 64 bits; check both", offset,
                 length);
  }
  if (offset + length > source.size) {
    return Error(
        Reason::kRange,
        "%d bytes at offset %d reach past the end of the %d-byte buffer; shorten the range", length,
        offset, source.size);
  }
  return absl::OkStatus();
}

}  // namespace rdmareg
