#include "client/wire/frame_socket.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string_view>
#include <utility>

#include "base/printable.h"
#include "client/wire/dial.h"

namespace rdmareg::client {
namespace {

// Bounds on what a faulty daemon can make us do.
constexpr int kMaxFramesAtOnce = 256;
constexpr size_t kMaxUntaken = 1024;

Status OutOfDescriptors() { return FailErrno(EMFILE, "cannot receive the daemon's descriptor"); }

Status RefusalOf(const proto::Refusal& refusal, std::span<const std::byte> bytes) {
  bytes = bytes.subspan(sizeof refusal);
  return {refusal.reason == 0 ? Reason::kProtocol : static_cast<Reason>(refusal.reason),
          Printable({reinterpret_cast<const char*>(bytes.data()), bytes.size()})};
}

}  // namespace

FrameSocket::FrameSocket(PrivateFd socket, EventNotifier& notifier)
    : socket_(std::move(socket)), notifier_(notifier) {
  notifier_.Watch(socket_.get());
}

void FrameSocket::Shutdown() {
  notifier_.Unwatch(socket_.get());
  // Unlike close, this ends the connection even if a child made without fork handlers has a copy.
  shutdown(socket_.get(), SHUT_RDWR);
  // The daemon keeps a connection charged for as long as anything in it is unread.
  for (char unread = 0; recv(socket_.get(), &unread, 1, MSG_DONTWAIT) > 0;) {
  }
}

Result<FrameSocket::Greeting> FrameSocket::Greet(uint64_t features, Deadline deadline) {
  // The daemon may have refused and closed already, so what it sent counts for more than a failure.
  static_cast<void>(SendFrame(proto::Bytes(proto::Hello{.features = features}), {}, deadline));
  for (InterruptPoll interrupt;;) {
    WaitFor(socket_.get(), POLLIN, interrupt.Slice(deadline));
    RDMAREG_TRY(Drain());
    RDMAREG_TRY(interrupt.Check());
    const MutexLock lock(mutex_);
    if (greeting_) return *std::exchange(greeting_, std::nullopt);
    if (Clock::now() >= deadline) return DeadlinePassed();
  }
}

Status FrameSocket::Send(uint64_t first_id, std::span<const int> fds, Deadline deadline) {
  const proto::Descriptors frame{.count = static_cast<uint32_t>(fds.size()), .first_id = first_id};
  return SendFrame(proto::Bytes(frame), fds, deadline);
}

Status FrameSocket::SendFrame(std::span<const std::byte> bytes, std::span<const int> fds,
                              Deadline deadline) {
  Backoff backoff(deadline);
  for (InterruptPoll interrupt;;) {
    RDMAREG_TRY(interrupt.Check());
    switch (const int error = SendPacket(socket_.get(), bytes, fds)) {
      case 0:
        return {};
      case EAGAIN:
        if (Clock::now() >= deadline) return DeadlinePassed();
        WaitFor(socket_.get(), POLLOUT, interrupt.Slice(deadline));
        continue;
      case ETOOMANYREFS:
        if (backoff.Sleep()) continue;
        return Fail(Reason::kExhausted,
                    "this user has more descriptors in flight on Unix sockets than this process "
                    "may open; raise its limit (ulimit -n)");
      case EPIPE:
      case ECONNRESET:
      case ENOTCONN:
        return DaemonClosed();
      default:
        return FailErrno(error, "cannot pass a descriptor to the daemon");
    }
  }
}

Result<PrivateFd> FrameSocket::Take(uint64_t id, Deadline deadline) {
  // It was sent ahead of its reply, so it is nearly always here. Another thread may be the one to
  // read it, which poll would not show.
  Backoff backoff(deadline);
  do {
    const Status stream = Drain();
    const MutexLock lock(mutex_);
    if (auto entry = received_.extract(id)) {
      if (!entry.mapped()) return OutOfDescriptors();
      return std::move(entry.mapped());
    }
    RDMAREG_TRY(stream);
  } while (backoff.Sleep());
  return Fail(Reason::kTimeout, "the daemon named a descriptor that it has not sent");
}

uint64_t FrameSocket::QueueRelease(std::span<const uint64_t> leases) {
  const MutexLock lock(mutex_);
  for (const uint64_t lease : leases) {
    if (unsent_releases_.empty() || unsent_releases_.back().size() == proto::kMaxReleaseIds) {
      unsent_releases_.emplace_back();
      ++last_release_;
    }
    unsent_releases_.back().push_back(lease);
  }
  return last_release_;
}

bool FrameSocket::FlushReleases(Deadline deadline) {
  struct {
    proto::Release header;
    uint64_t ids[proto::kMaxReleaseIds];
  } frame;
  const MutexLock lock(mutex_);
  while (!unsent_releases_.empty()) {
    const std::vector<uint64_t>& ids = unsent_releases_.front();
    frame.header.count = static_cast<uint32_t>(ids.size());
    std::copy(ids.begin(), ids.end(), frame.ids);
    const size_t size = sizeof frame.header + ids.size() * sizeof(uint64_t);
    if (const int error = SendPacket(socket_.get(), proto::Bytes(frame).first(size)); error == 0) {
      unsent_releases_.pop_front();
    } else if (error != EAGAIN || Clock::now() >= deadline) {
      return false;
    } else {
      WithoutLock(mutex_, [&] { WaitFor(socket_.get(), POLLOUT, deadline); });
    }
  }
  return true;
}

Status FrameSocket::Drain() {
  std::array<std::byte, proto::kMaxFrameBytes> buffer;
  const MutexLock lock(mutex_);
  for (int i = 0; i < kMaxFramesAtOnce && ended_.ok(); ++i) {
    Packet packet = ReceivePacket(socket_.get(), buffer);
    if (packet.error == EAGAIN) break;
    // A peer that closes with our frames unread causes one ECONNRESET, ahead of its own last
    // frames.
    if (packet.error != ECONNRESET) ended_ = Accept(std::move(packet));
  }
  if (credit_owed_ > 0 &&
      SendPacket(socket_.get(), proto::Bytes(proto::Credit{.count = credit_owed_})) == 0) {
    credit_owed_ = 0;
  }
  return ended_;
}

Status FrameSocket::Accept(Packet packet) {
  if (packet.error != 0 || packet.bytes.empty()) return DaemonClosed();
  if (const auto refusal = proto::Parse<proto::Refusal>(packet.bytes)) {
    return RefusalOf(*refusal, packet.bytes);
  }
  if (const auto welcome = proto::Parse<proto::Welcome>(packet.bytes)) {
    if (packet.fds_truncated) return OutOfDescriptors();
    greeting_ = {*welcome, std::move(packet.fds)};
  } else if (const auto frame = proto::Parse<proto::Descriptors>(packet.bytes)) {
    if ((frame->count != packet.fds.size() && !packet.fds_truncated) ||
        received_.size() + frame->count > kMaxUntaken) {
      return Fail(Reason::kProtocol, "the daemon sent descriptors that no call accounts for");
    }
    packet.fds.resize(frame->count);
    for (uint32_t i = 0; i < frame->count; ++i) {
      received_[frame->first_id + i] = PrivateFd(std::move(packet.fds[i]));
    }
    credit_owed_ += frame->count;
  } else if (proto::Parse<proto::Notify>(packet.bytes)) {
    // Reading it has made the socket unreadable, perhaps on behalf of some other call.
    notified_ = true;
    notifier_.Signal();
  }
  return {};  // A newer daemon may have more frames.
}

}  // namespace rdmareg::client
