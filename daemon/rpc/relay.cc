#include "daemon/rpc/relay.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/packet.h"
#include "daemon/support/error.h"

namespace rdmareg {

absl::StatusOr<UniqueFd> Relay::Start(EventLoop& loop,
                                      std::shared_ptr<const PeerSocket> connection) {
  // Or a read would skip an out-of-band byte, and close its descriptors unseen.
  const int on = 1;
  setsockopt(connection->socket.get(), SOL_SOCKET, SO_OOBINLINE, &on, sizeof on);

  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) != 0) {
    return SystemError(Reason::kInternal, errno, "cannot serve rpc.sock");
  }
  UniqueFd for_grpc(ends[0]);
  const auto relay = std::make_shared<Relay>(loop, std::move(connection), UniqueFd(ends[1]));
  // If the second fails, closing gRPC's end makes the first hang up.
  for (Side* const side : {&relay->grpc_, &relay->client_}) {
    side->watched = EPOLLIN;
    RETURN_IF_ERROR(loop.Watch(side->socket, side->watched, {relay, side}));
  }
  return for_grpc;
}

Relay::Relay(EventLoop& loop, std::shared_ptr<const PeerSocket> connection, UniqueFd inner)
    : loop_(loop),
      connection_(std::move(connection)),
      inner_(std::move(inner)),
      client_(*this, connection_->socket.get()),
      grpc_(*this, inner_.get()) {}

// One read at a time, so that a flood gets no more turns than anyone else.
void Relay::OnReady(Side& side, uint32_t events) {
  Side& other = &side == &client_ ? grpc_ : client_;
  bool open = (events & EPOLLOUT) == 0 || side.Send(std::exchange(side.unsent, {}));
  if (!other.unsent.empty()) {
    open = open && (events & (EPOLLHUP | EPOLLERR)) == 0;
  } else if (open && events != EPOLLOUT) {
    open = Forward(side, other);
  }
  if (open) {
    Rewatch(side, other);
    Rewatch(other, side);
    return;
  }
  // A worker closes the client's socket, which may take a while.
  shutdown(client_.socket, SHUT_RDWR);
  loop_.Unwatch(client_.socket);
  loop_.Unwatch(grpc_.socket);
}

bool Relay::Forward(Side& from, Side& to) {
  const bool untrusted = &from == &client_;
  if (untrusted && !Passes(tenant().CheckOverdraft())) return false;
  std::byte buffer[64 << 10];
  Packet packet = ReceivePacket(from.socket, buffer);
  if (packet.bytes.empty()) return packet.error == EAGAIN;
  if (!packet.fds.empty() || packet.fds_truncated) {
    tenant().Discard(std::move(packet.fds));
    return Passes(Error(Reason::kProtocol, "descriptors came on rpc.sock; use fd.sock"));
  }
  if (untrusted && !Passes(budget_.Consume(packet.bytes, Http2Budget::Clock::now()))) return false;
  return to.Send(packet.bytes);
}

bool Relay::Passes(const absl::Status& verdict) {
  if (!verdict.ok()) tenant().NoteRefusal(0, "rpc.sock", verdict);
  return verdict.ok();
}

void Relay::Rewatch(Side& side, const Side& other) {
  const uint32_t wanted =
      (other.unsent.empty() ? EPOLLIN : 0U) | (side.unsent.empty() ? 0U : EPOLLOUT);
  if (std::exchange(side.watched, wanted) != wanted) loop_.Rewatch(side.socket, wanted);
}

bool Relay::Side::Send(std::span<const std::byte> bytes) {
  const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN) return false;
  unsent.assign(bytes.begin() + std::max<ssize_t>(sent, 0), bytes.end());
  return true;
}

}  // namespace rdmareg
