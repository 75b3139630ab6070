#include "daemon/device/soft/dma_bufs.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>

#include "daemon/support/error.h"

namespace rdmareg {

absl::StatusOr<std::shared_ptr<const DmaBufs::Buffer>> DmaBufs::Hold(int fd) {
  struct stat file {};
  if (fstat(fd, &file) != 0) {
    const int error = errno;
    return SystemError(Reason::kDescriptor, error, "cannot examine the dma-buf");
  }
  const bool writable = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR;
  const Key key(file.st_dev, file.st_ino, file.st_size, writable);
  {
    const absl::MutexLock lock(&mu_);
    if (const auto found = held_.find(key); found != held_.end()) {
      if (auto buffer = found->second.lock()) return buffer;
    }
  }

  const std::shared_ptr<Buffer> made(new Buffer, [this, key](Buffer* buffer) {
    delete buffer;
    Forget(key);
  });
  made->size = file.st_size;
  made->writable = writable;
  made->mapping = Mapping::Map(fd, 0, made->size, writable ? PROT_READ | PROT_WRITE : PROT_READ);
  if (!made->mapping) {
    made->fd.Reset(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    const int error = errno;
    if (!made->fd) return SystemError(Reason::kDescriptor, error, "cannot hold the dma-buf");
  }

  // Another thread may have done the same meanwhile. `made` then dies after the lock is released.
  const absl::MutexLock lock(&mu_);
  std::weak_ptr<const Buffer>& entry = held_[key];
  if (auto buffer = entry.lock()) return buffer;
  entry = made;
  return made;
}

void DmaBufs::Forget(const Key& key) {
  const absl::MutexLock lock(&mu_);
  const auto found = held_.find(key);
  if (found != held_.end() && found->second.expired()) held_.erase(found);
}

}  // namespace rdmareg
