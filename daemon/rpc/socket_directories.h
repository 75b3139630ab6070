#ifndef RDMAREG_DAEMON_RPC_SOCKET_DIRECTORIES_H_
#define RDMAREG_DAEMON_RPC_SOCKET_DIRECTORIES_H_

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "daemon/io/listener.h"
#include "daemon/session/host.h"
#include "daemon/session/jobs.h"
#include "daemon/session/peer_socket.h"

namespace rdmareg {

class RpcServer;

// The socket directories through which clients come: DIR/client, where a peer's cgroup or
// credentials name its tenant, and DIR/tenants/ID, where the directory does. Only root and the
// daemon's user can enter DIR/tenants, so others reach a directory there only where it is mounted
// for them. The same two can enter DIR/operator, through which `rdmaregctl selftest` comes if it
// has to.
//
// For the event loop's thread only.
class SocketDirectories {
 public:
  SocketDirectories(Host& host, Jobs& jobs, RpcServer& rpc, std::string runtime_dir)
      : host_(host), jobs_(jobs), rpc_(rpc), runtime_dir_(std::move(runtime_dir)) {}

  absl::Status OpenCommon(std::vector<UniqueFd>& activated);

  // Makes DIR/tenants/ID and its sockets. Peers wait there until Bind names their tenant, which
  // happens once. The caller has checked that `id` is a plain name.
  absl::Status Open(const std::string& id);
  absl::Status Bind(const std::string& id, const std::string& tenant);
  // Removes the directory. Clients that came through it stay connected.
  void Close(const std::string& id);

  // Opens the directories that the policy asks for, and closes those that it no longer does.
  absl::Status FollowPolicy();

  std::string PathOf(const std::string& id) const { return runtime_dir_ + "/tenants/" + id; }

 private:
  struct Listeners {
    std::unique_ptr<Listener> fd;
    std::unique_ptr<Listener> rpc;
  };

  absl::StatusOr<Listeners> Listen(const std::string& path, std::vector<UniqueFd>& activated);
  // With no `tenant`, the peer's credentials decide.
  absl::Status Serve(Listeners& listeners, const std::string& id, const std::string& tenant);
  void Admit(UniqueFd socket, Resource kind, const std::string& id, const std::string& tenant);
  // Fills in all of `connection` but its socket, which it has.
  absl::Status Identify(Resource kind, std::string tenant, PeerSocket& connection);
  absl::StatusOr<std::string> TenantOfPeer(const PeerSocket& connection);

  Host& host_;
  Jobs& jobs_;
  RpcServer& rpc_;
  const std::string runtime_dir_;
  Listeners common_;
  Listeners operator_;
  std::map<std::string, Listeners> directories_;
  std::vector<std::string> from_policy_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_RPC_SOCKET_DIRECTORIES_H_
