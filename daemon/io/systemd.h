// The service manager's protocol. All of it is harmless where there is no systemd.
#ifndef RDMAREG_DAEMON_IO_SYSTEMD_H_
#define RDMAREG_DAEMON_IO_SYSTEMD_H_

#include <string>
#include <vector>

#include "base/unique_fd.h"
#include "daemon/io/event_loop.h"

namespace rdmareg {

// The descriptors that systemd passed to this process.
struct Inherited {
  struct Stored {
    std::string name;
    UniqueFd fd;
  };

  // Call it once, before any thread starts: it changes the environment.
  static Inherited Take();

  std::vector<UniqueFd> listeners;
  std::vector<Stored> stored;
};

void NotifyManager(const std::string& state);

// The descriptor store, which the next daemon inherits. These may block. The manager answers
// neither, and drops what does not fit.
bool HasManager();
absl::Status StoreWithManager(const std::string& label, int fd);
void RemoveFromManager(const std::string& label);

// Feeds the watchdog from the loop, so that a stalled loop gets the daemon restarted.
void FeedWatchdog(EventLoop& loop);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_IO_SYSTEMD_H_
