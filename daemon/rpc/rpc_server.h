#ifndef RDMAREG_DAEMON_RPC_RPC_SERVER_H_
#define RDMAREG_DAEMON_RPC_RPC_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "daemon/rpc/router.h"
#include "daemon/session/host.h"
#include "daemon/session/peer_socket.h"

namespace rdmareg {

// The gRPC server behind every rpc.sock, with health and reflection. One thread reads all
// connections, checks each call's token and quota, hands it to its tenant's workers, and
// sends their answer.
class RpcServer {
 public:
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(Host& host, Router router);
  // Waits for every call to be answered.
  virtual ~RpcServer() = default;

  // For the event loop's thread. The connection is held until either side ends it.
  virtual absl::Status Serve(std::shared_ptr<const PeerSocket> connection) = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_RPC_RPC_SERVER_H_
