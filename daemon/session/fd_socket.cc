#include "daemon/session/fd_socket.h"

#include <linux/sockios.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <optional>
#include <utility>

#include "base/packet.h"
#include "daemon/session/client.h"
#include "daemon/support/error.h"
#include "proto/frames.h"

namespace rdmareg {
namespace {

constexpr std::chrono::seconds kHandshakeLimit(10);
constexpr uint64_t kFeatures =
    proto::kFeatureDirect | proto::kFeatureReleaseFrames | proto::kFeaturePlacementLoss;

class FdSocket : public EventLoop::Watcher, public std::enable_shared_from_this<FdSocket> {
 public:
  FdSocket(Host& host, std::shared_ptr<const PeerSocket> connection)
      : host_(host), connection_(std::move(connection)) {}

  absl::Status Start() {
    RETURN_IF_ERROR(host_.loop.Watch(socket(), EPOLLIN | EPOLLRDHUP, shared_from_this()));
    timer_ = host_.loop.After(kHandshakeLimit, [self = shared_from_this()] {
      self->Refuse(Error(Reason::kTimeout, "no Hello frame came within %d s; send one first",
                         kHandshakeLimit.count()));
    });
    return absl::OkStatus();
  }

  // One packet at a time, so that a flood gets no more turns than anyone else.
  void OnReady(uint32_t events) override {
    if (ended_) return LeaveOnceRead();
    if ((events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0) {
      return End(Error(Reason::kUnavailable, "the connection has ended; connect again"));
    }
    if (const absl::Status served = Serve(); !served.ok()) Refuse(served);
  }

 private:
  int socket() const { return connection_->socket.get(); }
  Tenant& tenant() const { return *connection_->state->tenant; }

  absl::Status Serve() {
    RETURN_IF_ERROR(tenant().CheckOverdraft());
    std::byte buffer[proto::kMaxFrameBytes];
    Packet packet = ReceivePacket(socket(), buffer);
    if (packet.error == EAGAIN) return absl::OkStatus();
    absl::Status result = Dispatch(packet);
    tenant().Discard(std::move(packet.fds));
    return result;
  }

  // Leaves in `packet` the descriptors that it does not take.
  absl::Status Dispatch(Packet& packet) {
    if (packet.error != 0) return SystemError(Reason::kUnavailable, packet.error, "cannot read");
    if (packet.bytes_truncated) {
      return Error(Reason::kProtocol, "a frame is over the limit of %d bytes",
                   proto::kMaxFrameBytes);
    }
    if (const auto frame = proto::Parse<proto::Descriptors>(packet.bytes); frame && client_) {
      return TakeDescriptors(*frame, packet);
    }
    if (!packet.fds.empty()) {
      return Error(Reason::kProtocol,
                   "descriptors came unasked; send them in a Descriptors frame, after Welcome");
    }
    if (const auto frame = proto::Parse<proto::Credit>(packet.bytes); frame && client_) {
      return client_->AddCredit(frame->count);
    }
    if (const auto frame = proto::Parse<proto::Release>(packet.bytes);
        frame && (features_ & proto::kFeatureReleaseFrames) != 0) {
      return Release(frame->count, packet.bytes.subspan(sizeof *frame));
    }
    if (const auto frame = proto::Parse<proto::Hello>(packet.bytes); frame && !client_) {
      return Welcome(*frame);
    }
    return Error(Reason::kProtocol, "a frame of %d bytes is not a whole %s frame",
                 packet.bytes.size(), client_ ? "Descriptors, Credit or agreed Release" : "Hello");
  }

  absl::Status Welcome(const proto::Hello& hello) {
    const uint32_t protocol = std::min(hello.max_protocol, proto::kMaxProtocol);
    if (protocol < std::max(hello.min_protocol, proto::kMinProtocol)) {
      return Error(Reason::kVersion,
                   "the client speaks protocol versions %d to %d and the daemon %d to %d; upgrade "
                   "the older of the two",
                   hello.min_protocol, hello.max_protocol, proto::kMinProtocol,
                   proto::kMaxProtocol);
    }
    const bool direct = (hello.features & proto::kFeatureDirect) != 0;
    if (direct && !tenant().policy()->allow_direct) {
      return Error(Reason::kDenied,
                   "tenant %s may not use direct mode; connect without it and use brokered "
                   "endpoints, or ask the operator to allow it",
                   tenant().name());
    }

    ASSIGN_OR_RETURN(PublishedPage page, PublishedPage::Create("rdmareg-status"));
    features_ = hello.features & kFeatures;
    client_ = DestroyedOnWorker(
        tenant(), std::make_unique<Client>(host_, connection_, std::move(page.mapping), features_));
    host_.clients.Add(client_);
    CancelTimer();

    proto::Welcome welcome{.protocol = protocol,
                           .features = features_,
                           .epoch = host_.epoch,
                           .client = client_->id(),
                           .window = Inbox::kWindow};
    client_->token().copy(welcome.token, sizeof welcome.token);
    const int pages[] = {host_.liveness.fd(), page.fd.get()};
    const int error = SendPacket(socket(), proto::Bytes(welcome), pages);
    return error == 0 ? absl::OkStatus()
                      : SystemError(Reason::kUnavailable, error, "the daemon cannot send Welcome");
  }

  absl::Status TakeDescriptors(const proto::Descriptors& frame, Packet& packet) {
    if (packet.fds_truncated && frame.count <= kMaxPacketFds) {
      client_->inbox().NoteLost(frame.first_id, frame.count);
      return absl::OkStatus();
    }
    if (frame.count != packet.fds.size()) {
      return Error(Reason::kProtocol, "a frame announces %d descriptors and carries %d",
                   frame.count, packet.fds.size());
    }
    if (!timer_) ExpireLater();
    return client_->inbox().Deliver(frame.first_id, std::exchange(packet.fds, {}));
  }

  absl::Status Release(uint32_t count, std::span<const std::byte> payload) {
    if (count > payload.size() / sizeof(LeaseId)) {
      return Error(Reason::kProtocol, "a Release frame announces %d leases and carries %d", count,
                   payload.size() / sizeof(LeaseId));
    }
    LeaseId ids[proto::kMaxReleaseIds];
    std::memcpy(ids, payload.data(), count * sizeof(LeaseId));
    client_->QueueRelease({ids, count});
    return absl::OkStatus();
  }

  void ExpireLater() {
    timer_ = host_.loop.After(absl::ToChronoSeconds(Inbox::kLifetime), [self = shared_from_this()] {
      self->timer_.reset();
      if (self->client_->inbox().Expire()) self->ExpireLater();
    });
  }

  void CancelTimer() {
    if (timer_) host_.loop.Cancel(*std::exchange(timer_, std::nullopt));
  }

  void Refuse(const absl::Status& why) {
    tenant().NoteRefusal(client_ ? client_->id() : 0, client_ ? "frame" : "connect", why);
    End(why);
  }

  void End(const absl::Status& why) {
    ended_ = true;
    CancelTimer();
    if (client_) {
      std::exchange(client_, nullptr)->Disconnect(why);
      host_.loop.Rewatch(socket(), EPOLLOUT | EPOLLET);
      return LeaveOnceRead();
    }
    SendRefusal(socket(), why);
    host_.loop.Unwatch(socket());
  }

  // Descriptors that we sent count against our uid until they are read, even after we close the
  // socket. So the connection stays charged until the peer has read them or closed its end.
  void LeaveOnceRead() {
    int unread = 0;
    // The kernel wakes us while the last packet still counts for one byte.
    if (ioctl(socket(), SIOCOUTQ, &unread) != 0 || unread <= 1) host_.loop.Unwatch(socket());
  }

  Host& host_;
  const std::shared_ptr<const PeerSocket> connection_;
  std::shared_ptr<Client> client_;
  std::optional<EventLoop::TimerId> timer_;  // For the handshake, then for the inbox.
  uint64_t features_ = 0;
  bool ended_ = false;
};

}  // namespace

absl::Status ServeFdSocket(Host& host, std::shared_ptr<const PeerSocket> connection) {
  // Room for a few dozen frames. This, not the window, bounds the descriptors in flight to a client
  // that gives credit without reading.
  const int bytes = 16384;
  setsockopt(connection->socket.get(), SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
  return std::make_shared<FdSocket>(host, std::move(connection))->Start();
}

}  // namespace rdmareg
