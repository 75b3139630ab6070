#ifndef RDMAREG_DAEMON_DEVICE_EVENT_FD_H_
#define RDMAREG_DAEMON_DEVICE_EVENT_FD_H_

#include <sys/eventfd.h>

#include <cerrno>

#include "base/unique_fd.h"
#include "daemon/support/error.h"

namespace rdmareg {

// A descriptor that is readable from Signal() until Clear(). Thread-safe, and never blocks.
class EventFd {
 public:
  static absl::StatusOr<EventFd> Create() {
    const int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (fd >= 0) return EventFd(fd);
    const int error = errno;
    return SystemError(Reason::kInternal, error, "cannot create an eventfd");
  }

  int fd() const { return fd_.get(); }
  void Signal() const { eventfd_write(fd(), 1); }
  void Clear() const {
    eventfd_t count = 0;
    eventfd_read(fd(), &count);
  }

 private:
  explicit EventFd(int fd) : fd_(fd) {}

  UniqueFd fd_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_EVENT_FD_H_
