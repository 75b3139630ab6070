#include "daemon/tenant/identity.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "base/printable.h"
#include "base/unique_fd.h"
#include "daemon/support/error.h"

namespace rdmareg {

absl::StatusOr<Peer> ReadPeer(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) {
    return SystemError(Reason::kInternal, errno, "cannot read the peer's credentials");
  }
  Peer peer{credentials.pid, credentials.uid, {credentials.gid}};

  // Given no room, the kernel reports how much it needs.
  size = 0;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size) != 0 && errno == ERANGE) {
    peer.gids.resize(1 + size / sizeof(gid_t));
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, &peer.gids[1], &size) != 0) {
      return SystemError(Reason::kInternal, errno, "cannot read the peer's groups");
    }
  }
  return peer;
}

std::string ReadCommand(pid_t pid) {
  const UniqueFd file(open(absl::StrFormat("/proc/%d/comm", pid).c_str(), O_RDONLY | O_CLOEXEC));
  char line[64];
  const ssize_t size = file ? read(file.get(), line, sizeof line) : 0;
  return size > 0 ? Printable(std::string_view(line, size - 1)) : "";
}

absl::StatusOr<std::string> TenantNameOf(const Peer& peer, const Policy& policy) {
  for (const TenantRule& rule : policy.tenants) {
    if (std::count(rule.uids.begin(), rule.uids.end(), peer.uid) > 0) return rule.name;
  }
  for (const TenantRule& rule : policy.tenants) {
    if (std::find_first_of(rule.gids.begin(), rule.gids.end(), peer.gids.begin(),
                           peer.gids.end()) != rule.gids.end()) {
      return rule.name;
    }
  }
  if (policy.admit_unlisted) return absl::StrFormat("uid:%d", peer.uid);
  return Error(Reason::kDenied,
               "uid %d belongs to no tenant; ask the operator to add it to the configuration",
               peer.uid);
}

}  // namespace rdmareg
