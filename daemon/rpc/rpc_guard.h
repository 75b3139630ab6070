// Checks what a tenant writes on rpc.sock before gRPC sees it. gRPC has no hook for that, and a
// proxy would add two system calls and a thread switch to every call, so this program defines
// recvmsg itself. A connection ends if it exceeds its Http2Budget, or carries descriptors.
//
// gRPC leaves no room for descriptors when it reads, so the kernel would close them on gRPC's
// thread, and closing a lingering TCP socket would stall that thread for all tenants. Only Linux
// 6.16 and later let a socket refuse them.
#ifndef RDMAREG_DAEMON_RPC_RPC_GUARD_H_
#define RDMAREG_DAEMON_RPC_RPC_GUARD_H_

#include <memory>

#include "absl/status/status.h"
#include "daemon/io/event_loop.h"
#include "daemon/session/peer_socket.h"

namespace rdmareg {

// Guards the connection, and keeps it charged, until either side shuts it down, as gRPC does when
// it is done with its duplicate. For the event loop's thread.
absl::Status GuardRpcSocket(EventLoop& loop, std::shared_ptr<const PeerSocket> connection);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_RPC_RPC_GUARD_H_
