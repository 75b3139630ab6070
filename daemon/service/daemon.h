#ifndef RDMAREG_DAEMON_SERVICE_DAEMON_H_
#define RDMAREG_DAEMON_SERVICE_DAEMON_H_

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace rdmareg {

struct DaemonOptions {
  std::string config;  // Empty for none.
  std::string runtime_dir;
  std::vector<std::string> devices;
};

// Serves until SIGTERM or SIGINT. Call it on the main thread, before any other has started.
absl::Status RunDaemon(const DaemonOptions& options);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_DAEMON_H_
