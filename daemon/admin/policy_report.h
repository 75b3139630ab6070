#ifndef RDMAREG_DAEMON_ADMIN_POLICY_REPORT_H_
#define RDMAREG_DAEMON_ADMIN_POLICY_REPORT_H_

#include "absl/status/statusor.h"
#include "daemon/session/host.h"
#include "proto/admin.pb.h"

namespace rdmareg {

// All of the report but its `files`. Thread-safe.
absl::StatusOr<v1::PolicyReport> ReportPolicy(const Host& host, const v1::PolicyRequest& request);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_POLICY_REPORT_H_
