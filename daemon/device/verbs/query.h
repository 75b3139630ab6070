// Asks an open NIC what it is and what it can do. These calls may block in the driver.
#ifndef RDMAREG_DAEMON_DEVICE_VERBS_QUERY_H_
#define RDMAREG_DAEMON_DEVICE_VERBS_QUERY_H_

#include <vector>

#include "absl/status/statusor.h"
#include "daemon/device/device.h"
#include "daemon/device/verbs/handles.h"

namespace rdmareg {

absl::StatusOr<Verbs<ibv_context>> OpenContext(ibv_device* device);
absl::StatusOr<Verbs<ibv_pd>> AllocatePd(ibv_context* context);

// Tries what cannot be asked, so success also shows that a domain can be allocated.
absl::StatusOr<DeviceCaps> QueryCaps(ibv_context* context);

absl::StatusOr<std::vector<Port>> QueryPorts(ibv_context* context);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_VERBS_QUERY_H_
