#include "daemon/io/systemd.h"

#include <sys/socket.h>
#include <systemd/sd-daemon.h>

#include <cstdlib>

#include "daemon/support/error.h"

namespace rdmareg {

Inherited Inherited::Take() {
  Inherited inherited;
  char** names = nullptr;
  const int count = sd_listen_fds_with_names(/*unset_environment=*/1, &names);
  for (int i = 0; i < count; ++i) {
    UniqueFd fd(SD_LISTEN_FDS_START + i);
    if (sd_is_socket(fd.get(), AF_UNIX, /*type=*/0, /*listening=*/1) > 0) {
      inherited.listeners.push_back(std::move(fd));
    } else {
      inherited.stored.push_back({names[i], std::move(fd)});
    }
    std::free(names[i]);
  }
  std::free(names);
  return inherited;
}

void NotifyManager(const std::string& state) { sd_notify(0, state.c_str()); }

bool HasManager() { return std::getenv("NOTIFY_SOCKET") != nullptr; }

absl::Status StoreWithManager(const std::string& label, int fd) {
  // Without FDPOLL=0 the manager would drop a device that polls as hung up.
  const std::string state = "FDSTORE=1\nFDPOLL=0\nFDNAME=" + label;
  const int sent = sd_pid_notify_with_fds(0, 0, state.c_str(), &fd, 1);
  return sent > 0 ? absl::OkStatus()
                  : SystemError(Reason::kUnavailable, -sent, "cannot reach the service manager");
}

void RemoveFromManager(const std::string& label) {
  NotifyManager("FDSTOREREMOVE=1\nFDNAME=" + label);
}

void FeedWatchdog(EventLoop& loop) {
  uint64_t microseconds = 0;
  if (sd_watchdog_enabled(0, &microseconds) <= 0) return;
  NotifyManager("WATCHDOG=1");
  loop.After(std::chrono::microseconds(microseconds / 3), [&loop] { FeedWatchdog(loop); });
}

}  // namespace rdmareg
