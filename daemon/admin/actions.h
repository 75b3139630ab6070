// What an operator can do to a running daemon. Thread-safe.
#ifndef RDMAREG_DAEMON_ADMIN_ACTIONS_H_
#define RDMAREG_DAEMON_ADMIN_ACTIONS_H_

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "daemon/session/host.h"
#include "proto/admin.pb.h"

namespace rdmareg {

// May block in the driver, and beyond the deadline, which only limits waiting for other threads.
absl::StatusOr<v1::RevokeResponse> Revoke(Host& host, const v1::RevokeRequest& request,
                                          absl::Time deadline);

// May block in the driver.
absl::StatusOr<v1::RemoveResponse> RemoveName(Host& host, const v1::RemoveRequest& request);

absl::StatusOr<v1::DrainResponse> Drain(Host& host, const v1::DrainRequest& request);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_ACTIONS_H_
