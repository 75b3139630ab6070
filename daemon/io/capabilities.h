#ifndef RDMAREG_DAEMON_IO_CAPABILITIES_H_
#define RDMAREG_DAEMON_IO_CAPABILITIES_H_

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace rdmareg {

struct Needs {
  std::vector<std::string> readable;
  std::string writable;
  bool low_port = false;
};

// Gives up, for good, every capability but those that turn out to be needed: CAP_IPC_LOCK if locked
// memory is limited, CAP_DAC_OVERRIDE if a path is otherwise out of reach, and CAP_NET_BIND_SERVICE
// for a low port. mlx5 fixes a context's firmware rights by the capabilities of whoever opens it,
// and a client in direct mode gets such a context. Call it before any thread starts.
absl::Status DropCapabilities(const Needs& needs);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_IO_CAPABILITIES_H_
