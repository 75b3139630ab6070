#ifndef RDMAREG_DAEMON_RPC_RELAY_H_
#define RDMAREG_DAEMON_RPC_RELAY_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"
#include "daemon/io/event_loop.h"
#include "daemon/rpc/http2_budget.h"
#include "daemon/session/peer_socket.h"

namespace rdmareg {

// Copies bytes between a tenant's connection to rpc.sock and a socket pair, whose other end is all
// that gRPC gets. So whatever gRPC does, it reads only what has been checked. The connection ends
// if it exceeds its Http2Budget, or carries descriptors.
//
// gRPC leaves no room for descriptors when it reads, so the kernel would close them on gRPC's
// thread, and closing a lingering TCP socket would stall that thread for all tenants. Only Linux
// 6.16 and later let a socket refuse them.
//
// For the event loop's thread only. The loop owns it until either side hangs up.
class Relay {
 public:
  // Returns gRPC's socket.
  static absl::StatusOr<UniqueFd> Start(EventLoop& loop,
                                        std::shared_ptr<const PeerSocket> connection);

  Relay(EventLoop& loop, std::shared_ptr<const PeerSocket> connection, UniqueFd inner);

 private:
  struct Side final : EventLoop::Watcher {
    Side(Relay& relay, int socket) : relay(relay), socket(socket) {}
    void OnReady(uint32_t events) override { relay.OnReady(*this, events); }
    // Sends as much as fits and keeps the rest. Returns false if the socket has ended.
    bool Send(std::span<const std::byte> bytes);

    Relay& relay;
    const int socket;
    uint32_t watched = 0;
    // While there is any, the other side is not read, so this holds at most one read.
    std::vector<std::byte> unsent;
  };

  Tenant& tenant() const { return *connection_->state->tenant; }
  void OnReady(Side& side, uint32_t events);
  // Both return false if the connection must end.
  bool Forward(Side& from, Side& to);
  bool Passes(const absl::Status& verdict);
  void Rewatch(Side& side, const Side& other);

  EventLoop& loop_;
  const std::shared_ptr<const PeerSocket> connection_;
  const UniqueFd inner_;
  Side client_;
  Side grpc_;
  Http2Budget budget_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_RPC_RELAY_H_
