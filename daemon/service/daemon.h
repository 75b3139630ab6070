#ifndef RDMAREG_DAEMON_SERVICE_DAEMON_H_
#define RDMAREG_DAEMON_SERVICE_DAEMON_H_

#include <string>

#include "absl/status/status.h"
#include "daemon/service/admin/configurator.h"

namespace rdmareg {

struct DaemonOptions {
  ConfigSource config;
  std::string runtime_dir;
};

// Serves until SIGTERM or SIGINT. Call it on the main thread, before any other has started.
absl::Status RunDaemon(const DaemonOptions& options);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_DAEMON_H_
