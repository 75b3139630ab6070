#ifndef RDMAREG_DAEMON_SESSION_PEER_SOCKET_H_
#define RDMAREG_DAEMON_SESSION_PEER_SOCKET_H_

#include <memory>
#include <string>
#include <utility>

#include "base/unique_fd.h"
#include "daemon/session/tenants.h"
#include "daemon/tenant/identity.h"
#include "daemon/tenant/quota.h"

namespace rdmareg {

// Shares an object whose destruction may block: whichever thread lets go last, it is destroyed on
// the workers of `tenant`, which it must keep alive.
template <typename T>
std::shared_ptr<T> DestroyedOnWorker(Tenant& tenant, std::unique_ptr<T> object) {
  return std::shared_ptr<T>(object.release(), [&tenant](T* last) {
    tenant.workers().Post([doomed = std::unique_ptr<T>(last)] {});
  });
}

// An accepted socket, charged to its tenant. Closing it also closes the descriptors that the peer
// sent and we have not read, so it belongs in DestroyedOnWorker.
struct PeerSocket {
  std::shared_ptr<TenantState> state;
  Peer peer;
  std::string directory;  // The ID of DIR/tenants/ID that it came through, or "" for DIR/client.
  Charge charge;
  UniqueFd socket;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_PEER_SOCKET_H_
