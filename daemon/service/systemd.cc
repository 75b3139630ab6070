#include "daemon/service/systemd.h"

#include <sys/socket.h>
#include <systemd/sd-daemon.h>

#include <cstdlib>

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

void FeedWatchdog(EventLoop& loop) {
  uint64_t microseconds = 0;
  if (sd_watchdog_enabled(0, &microseconds) <= 0) return;
  NotifyManager("WATCHDOG=1");
  loop.After(std::chrono::microseconds(microseconds / 3), [&loop] { FeedWatchdog(loop); });
}

}  // namespace rdmareg
