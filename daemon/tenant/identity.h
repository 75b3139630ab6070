// Who is at the other end of a socket.
#ifndef RDMAREG_DAEMON_TENANT_IDENTITY_H_
#define RDMAREG_DAEMON_TENANT_IDENTITY_H_

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace rdmareg {

// As the kernel recorded it when the peer connected.
struct Peer {
  pid_t pid = 0;  // Pids are reused, and are 0 across pid namespaces.
  uid_t uid = 0;
  std::vector<gid_t> gids;  // The primary one first.
};

absl::StatusOr<Peer> ReadPeer(int socket);

// The process's short name, or "" if it cannot be seen. Unlike reading its command line, this takes
// no lock that the process could hold.
std::string ReadCommand(pid_t pid);

// A process as /proc shows it now. These read only the kernel's memory, under no lock that a
// process can hold.
struct Process {
  Peer credentials;
  std::string cgroup;  // In the unified hierarchy, such as "/system.slice/cron.service".
};
absl::StatusOr<Process> ReadProcess(pid_t pid);

// The cgroup of the process that connected. Call it as soon as the socket is accepted.
absl::StatusOr<std::string> ReadPeerCgroup(int socket, const Peer& peer);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_IDENTITY_H_
