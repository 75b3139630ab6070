#ifndef RDMAREG_DAEMON_SESSION_FD_SOCKET_H_
#define RDMAREG_DAEMON_SESSION_FD_SOCKET_H_

#include <memory>

#include "absl/status/status.h"
#include "daemon/session/host.h"
#include "daemon/session/peer_socket.h"

namespace rdmareg {

// Serves a connection to fd.sock on the event loop, from its handshake to its end, which is also
// the client's end.
absl::Status ServeFdSocket(Host& host, std::shared_ptr<const PeerSocket> connection);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_FD_SOCKET_H_
