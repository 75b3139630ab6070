#ifndef RDMAREG_CLIENT_SUPPORT_DEADLINE_H_
#define RDMAREG_CLIENT_SUPPORT_DEADLINE_H_

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <chrono>

namespace rdmareg::client {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

// Waits for `events` on `fd`, through signals. Returns those that came, or 0 at the deadline.
inline int WaitFor(int fd, int events, Deadline deadline) {
  pollfd watched{.fd = fd, .events = static_cast<short>(events)};
  for (;;) {
    const std::chrono::nanoseconds left = std::max(deadline - Clock::now(), Clock::duration());
    const timespec timeout{.tv_sec = left.count() / std::nano::den,
                           .tv_nsec = left.count() % std::nano::den};
    const int ready = ppoll(&watched, 1, &timeout, nullptr);
    if (ready >= 0) return ready == 0 ? 0 : watched.revents;
    if (errno != EINTR) return POLLERR;
  }
}

// Sleeps between attempts at something that the kernel gives no way to wait for.
class Backoff {
 public:
  explicit Backoff(Deadline deadline) : deadline_(deadline) {}

  // Returns false once the deadline has passed.
  bool Sleep() {
    const Deadline now = Clock::now();
    if (now >= deadline_) return false;
    WaitFor(-1, 0, std::min(now + pause_, deadline_));
    pause_ = std::min<Clock::duration>(2 * pause_, std::chrono::milliseconds(10));
    return true;
  }

 private:
  Deadline deadline_;
  Clock::duration pause_ = std::chrono::microseconds(50);
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_SUPPORT_DEADLINE_H_
