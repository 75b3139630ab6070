#include "daemon/rpc/rpc_guard.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "base/packet.h"
#include "daemon/rpc/http2_budget.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

// The same for all duplicates of a socket, and never reused.
uint64_t CookieOf(int socket) {
  uint64_t cookie = 0;
  socklen_t size = sizeof cookie;
  getsockopt(socket, SOL_SOCKET, SO_COOKIE, &cookie, &size);
  return cookie;
}

class Guard;

struct Guards {
  absl::Mutex mu;
  absl::flat_hash_map<uint64_t, std::weak_ptr<Guard>> by_cookie ABSL_GUARDED_BY(mu);
};

Guards& AllGuards() {
  static auto* const guards = new Guards;
  return *guards;
}

class Guard : public EventLoop::Watcher, public std::enable_shared_from_this<Guard> {
 public:
  Guard(EventLoop& loop, std::shared_ptr<const PeerSocket> connection)
      : loop_(loop), connection_(std::move(connection)), cookie_(CookieOf(socket())) {}

  ~Guard() override {
    Guards& guards = AllGuards();
    absl::MutexLock lock(&guards.mu);
    guards.by_cookie.erase(cookie_);
  }

  static std::shared_ptr<Guard> Of(int socket) {
    const uint64_t cookie = CookieOf(socket);
    Guards& guards = AllGuards();
    absl::MutexLock lock(&guards.mu);
    const auto entry = guards.by_cookie.find(cookie);
    return entry == guards.by_cookie.end() ? nullptr : entry->second.lock();
  }

  absl::Status Start() {
    // Or a read would skip an out-of-band byte, and close its descriptors unseen.
    const int on = 1;
    setsockopt(socket(), SOL_SOCKET, SO_OOBINLINE, &on, sizeof on);
    {
      Guards& guards = AllGuards();
      absl::MutexLock lock(&guards.mu);
      guards.by_cookie[cookie_] = weak_from_this();
    }
    return loop_.Watch(socket(), EPOLLHUP, shared_from_this());
  }

  // Nothing more can be sent. Whoever closes the socket last closes the descriptors still in it,
  // and that may be gRPC, so a worker empties it first.
  void OnReady(uint32_t /*events*/) override {
    loop_.Unwatch(socket());
    tenant().workers().Post([self = shared_from_this()] {
      std::byte unread[16384];
      while (recv(self->socket(), unread, sizeof unread, MSG_DONTWAIT) > 0) {
      }
    });
  }

  // Returns whether gRPC may have the `size` bytes that were just read into `message`.
  bool Passes(const msghdr& message, size_t size, std::vector<UniqueFd> fds) {
    const absl::Status verdict =
        fds.empty() ? Consume(message, size)
                    : Error(Reason::kProtocol, "descriptors came on rpc.sock; use fd.sock");
    tenant().Discard(std::move(fds));
    return Accept(verdict);
  }

  bool MayRead() { return !refused_ && Accept(tenant().CheckOverdraft()); }

 private:
  // A refusal must last, since gRPC forgets an error that follows a good read.
  bool Accept(const absl::Status& verdict) {
    if (verdict.ok()) return true;
    refused_ = true;
    shutdown(socket(), SHUT_RDWR);
    tenant().NoteRefusal(0, "rpc.sock", verdict);
    return false;
  }

  int socket() const { return connection_->socket.get(); }
  Tenant& tenant() const { return *connection_->state->tenant; }

  absl::Status Consume(const msghdr& message, size_t size) ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    for (const iovec& part : std::span(message.msg_iov, message.msg_iovlen)) {
      const std::span bytes(static_cast<std::byte*>(part.iov_base), std::min(part.iov_len, size));
      RETURN_IF_ERROR(budget_.Consume(bytes, Http2Budget::Clock::now()));
      size -= bytes.size();
    }
    return absl::OkStatus();
  }

  EventLoop& loop_;
  const std::shared_ptr<const PeerSocket> connection_;
  const uint64_t cookie_;
  std::atomic<bool> refused_ = false;
  absl::Mutex mu_;
  Http2Budget budget_ ABSL_GUARDED_BY(mu_);
};

ssize_t Reset() {
  errno = ECONNRESET;
  return -1;
}

ssize_t GuardedReceive(int socket, msghdr& message, int flags) {
  // A caller that leaves room for descriptors is not gRPC reading a Unix socket.
  const std::shared_ptr<Guard> guard = message.msg_control == nullptr ? Guard::Of(socket) : nullptr;
  if (!guard) return syscall(SYS_recvmsg, socket, &message, flags);

  if (!guard->MayRead()) return Reset();

  PacketControl control;
  msghdr roomy = message;
  roomy.msg_control = &control;
  roomy.msg_controllen = sizeof control;
  const ssize_t size = syscall(SYS_recvmsg, socket, &roomy, flags | MSG_CMSG_CLOEXEC);
  if (size < 0) return size;
  message.msg_flags = roomy.msg_flags;
  return guard->Passes(message, size, OwnDescriptors(roomy)) ? size : Reset();
}

}  // namespace

absl::Status GuardRpcSocket(EventLoop& loop, std::shared_ptr<const PeerSocket> connection) {
  return std::make_shared<Guard>(loop, std::move(connection))->Start();
}

}  // namespace rdmareg

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t recvmsg(int socket, msghdr* message, int flags) {
  return rdmareg::GuardedReceive(socket, *message, flags);
}
