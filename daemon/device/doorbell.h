#ifndef RDMAREG_DAEMON_DEVICE_DOORBELL_H_
#define RDMAREG_DAEMON_DEVICE_DOORBELL_H_

#include <sys/eventfd.h>

#include <cerrno>

#include "base/unique_fd.h"
#include "daemon/support/error.h"

namespace rdmareg {

// A descriptor that is readable from Ring() until Clear(). Thread-safe, and never blocks.
class Doorbell {
 public:
  static absl::StatusOr<Doorbell> Create() {
    const int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (fd >= 0) return Doorbell(fd);
    const int error = errno;
    return SystemError(Reason::kInternal, error, "cannot create an eventfd");
  }

  int fd() const { return fd_.get(); }
  void Ring() const { eventfd_write(fd(), 1); }
  void Clear() const {
    eventfd_t count = 0;
    eventfd_read(fd(), &count);
  }

 private:
  explicit Doorbell(int fd) : fd_(fd) {}

  UniqueFd fd_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_DOORBELL_H_
