// Who is at the other end of a socket, and which tenant that makes them.
#ifndef RDMAREG_DAEMON_TENANT_IDENTITY_H_
#define RDMAREG_DAEMON_TENANT_IDENTITY_H_

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/tenant/policy.h"

namespace rdmareg {

// As the kernel recorded it when the peer connected.
struct Peer {
  pid_t pid = 0;  // For display only: pids are reused, and are 0 across pid namespaces.
  uid_t uid = 0;
  std::vector<gid_t> gids;  // The primary one first.
};

absl::StatusOr<Peer> ReadPeer(int socket);

// The process's short name, or "" if it cannot be seen. Unlike reading its command line, this takes
// no lock that the process could hold.
std::string ReadCommand(pid_t pid);

// The tenant of a peer of the common socket directory.
absl::StatusOr<std::string> TenantNameOf(const Peer& peer, const Policy& policy);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_IDENTITY_H_
