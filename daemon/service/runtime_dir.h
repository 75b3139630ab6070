#ifndef RDMAREG_DAEMON_SERVICE_RUNTIME_DIR_H_
#define RDMAREG_DAEMON_SERVICE_RUNTIME_DIR_H_

#include <sys/types.h>

#include <string>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"

namespace rdmareg {

// Makes the directory if it is missing, and gives it `mode` whatever the umask.
absl::Status MakeDirectory(const std::string& path, mode_t mode);

// Makes the runtime directory and holds it for as long as the result is open. The kernel drops the
// lock when a daemon dies, so any socket that the holder finds there is stale.
absl::StatusOr<UniqueFd> LockRuntimeDirectory(const std::string& path);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_RUNTIME_DIR_H_
