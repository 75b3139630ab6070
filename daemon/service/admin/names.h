// The operator's view of named buffers. Thread-safe.
#ifndef RDMAREG_DAEMON_SERVICE_ADMIN_NAMES_H_
#define RDMAREG_DAEMON_SERVICE_ADMIN_NAMES_H_

#include "absl/status/statusor.h"
#include "daemon/service/admin/inventory.h"

namespace rdmareg {

// In the order of tenant, then name. Never waits for a driver.
void ListNames(Host& host, const v1::Filter& filter, Emit<v1::NameInfo> emit);

// May block in the driver.
absl::StatusOr<v1::RemoveResponse> RemoveName(Host& host, const v1::RemoveRequest& request);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_ADMIN_NAMES_H_
