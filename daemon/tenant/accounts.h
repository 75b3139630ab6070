// Users and groups by name. A lookup may block: the host's database can be on the network.
#ifndef RDMAREG_DAEMON_TENANT_ACCOUNTS_H_
#define RDMAREG_DAEMON_TENANT_ACCOUNTS_H_

#include <sys/types.h>

#include <string>

#include "absl/status/statusor.h"

namespace rdmareg {

absl::StatusOr<uid_t> FindUser(const std::string& name);
absl::StatusOr<gid_t> FindGroup(const std::string& name);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_ACCOUNTS_H_
