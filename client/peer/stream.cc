#include "client/peer/stream.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "client/peer/protocol.h"

namespace rdmareg::client::peer {
namespace {

// A frame is this length, and then a sealed message. An empty message is a heartbeat. A length of 0
// is a listener's refusal.
using Length = uint32_t;

constexpr std::chrono::seconds kHeartbeat{1};
constexpr size_t kMaxFirstRequest = 128;
constexpr size_t kMaxFirstReply = 64 << 10;
constexpr size_t kFirstBuffer = 256;
constexpr size_t kUsualBuffer = 16 << 10;
constexpr int kReadsInRound = 16;
constexpr size_t kMaxParts = 512;
// A listener reads no more requests while this much of its output is unsent.
constexpr uint64_t kMaxQueued = 16 << 20;

// Takes `bytes` off the front of `parts`, starting at `next`. Returns how many it had no part for.
size_t Consume(std::vector<iovec>& parts, size_t& next, size_t bytes) {
  while (bytes > 0 && next < parts.size()) {
    iovec& part = parts[next];
    const size_t taken = std::min(bytes, part.iov_len);
    part = {static_cast<char*>(part.iov_base) + taken, part.iov_len - taken};
    bytes -= taken;
    if (part.iov_len == 0) ++next;
  }
  return bytes;
}

Status WrongSecret() {
  return Fail(Reason::kDenied,
              "the two sides do not have the same secret; give both the same `secret` or "
              "RDMAREG_SECRET_FILE");
}

}  // namespace

Result<std::unique_ptr<Stream>> Stream::Open(PrivateFd socket, Role role, const Secret& secret,
                                             std::string first, Poller& poller,
                                             std::function<void()> ready) {
  std::unique_ptr<Stream> stream(new Stream(std::move(socket), role, secret, std::move(first)));
  RDMAREG_ASSIGN(stream->watch_, poller.Add(stream->socket_.get(), EPOLLIN, std::move(ready)));
  if (role == Role::kDialler) stream->Queue(stream->cipher_.hello());
  stream->Flush();
  return stream;
}

Stream::Stream(PrivateFd socket, Role role, const Secret& secret, std::string first)
    : socket_(std::move(socket)),
      role_(role),
      cipher_(role, secret),
      first_(std::move(first)),
      input_(kFirstBuffer) {}

Status Stream::Tick(Deadline now) {
  // Unread input means that it is this side which has been held up.
  if (now - heard_at_ >= kMaxSilence &&
      (!established_ || paused_ || WaitFor(socket_.get(), POLLIN, now) == 0)) {
    // The kernel would go on sending the bytes of transfers that are about to fail.
    const linger abort{.l_onoff = 1};
    setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &abort, sizeof abort);
    return Fail(Reason::kPeer, "it has not answered for %d s",
                static_cast<int>(kMaxSilence.count()));
  }
  if (established_ && output_.empty() && now - spoke_at_ >= kHeartbeat) {
    Send({});
    Flush();
  }
  return {};
}

// Sending

std::string& Stream::Tail() {
  if (output_.empty() || output_.back().sent > 0 || !output_.back().payload.parts.empty()) {
    output_.emplace_back();
  }
  return output_.back().bytes;
}

void Stream::Queue(std::string_view bytes) {
  Tail() += bytes;
  queued_ += bytes.size();
}

void Stream::Send(std::string_view message, Payload payload) {
  const Length length = message.size() + Cipher::kTagBytes;
  Queue({reinterpret_cast<const char*>(&length), sizeof length});
  cipher_.Seal(message, output_.back().bytes);
  queued_ += length;
  for (const iovec& part : payload.parts) queued_ += part.iov_len;
  output_.back().payload = std::move(payload);
}

void Stream::CopyUnsent() {
  for (Chunk& chunk : output_) {
    for (const iovec& part : std::span(chunk.payload.parts).subspan(chunk.next)) {
      chunk.bytes.append(static_cast<const char*>(part.iov_base), part.iov_len);
    }
    chunk.payload = {};
    chunk.next = 0;
  }
}

void Stream::Flush() {
  if (serving_) return;
  for (bool room = true; room && !output_.empty() && failure_.ok();) {
    std::array<iovec, kMaxParts> parts;
    msghdr message{.msg_iov = parts.data()};
    size_t offered = 0;
    const auto offer = [&](iovec part) {
      if (part.iov_len == 0 || message.msg_iovlen == kMaxParts) return;
      parts[message.msg_iovlen++] = part;
      offered += part.iov_len;
    };
    for (Chunk& chunk : output_) {
      offer({chunk.bytes.data() + chunk.sent, chunk.bytes.size() - chunk.sent});
      std::ranges::for_each(std::span(chunk.payload.parts).subspan(chunk.next), offer);
      if (message.msg_iovlen == kMaxParts || offered >= kMaxSliceBytes) break;
    }
    const Deadline before = Clock::now();
    const ssize_t sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) failure_ = {Reason::kPeer, ErrnoText(errno)};
    if (sent > 0) Sent(sent, before);
    room = sent == static_cast<ssize_t>(offered);
  }
  // A paused stream may have requests in its buffer, so it must be served again without new input.
  watch_->SetEvents(paused_ ? EPOLLOUT : output_.empty() ? EPOLLIN : EPOLLIN | EPOLLOUT);
}

void Stream::Sent(size_t bytes, Deadline when) {
  sent_ += bytes;
  if (CheckNotHeldUp().ok()) spoke_at_ = when;  // Speaking too late mends nothing.
  // Only the other side's reading can show that it is alive.
  if (paused_) heard_at_ = when;
  while (!output_.empty()) {
    Chunk& chunk = output_.front();
    const size_t taken = std::min(bytes, chunk.bytes.size() - chunk.sent);
    chunk.sent += taken;
    bytes = Consume(chunk.payload.parts, chunk.next, bytes - taken);
    if (chunk.sent < chunk.bytes.size() || chunk.next < chunk.payload.parts.size()) return;
    output_.pop_front();
  }
}

// Receiving

// A dialler always reads, or the two sides could wait for each other.
bool Stream::congested() const { return role_ == Role::kListener && queued_ - sent_ > kMaxQueued; }

Status Stream::Serve(Receiver& receiver) {
  serving_ = true;
  Result<bool> progress = true;
  for (int reads = 0; progress.ok() && *progress;) {
    if ((paused_ = congested())) break;
    progress = !agreed_ ? TakeHello() : in_payload_ ? TakePayload(receiver) : TakeMessage(receiver);
    if (progress.ok() && !*progress && reads++ < kReadsInRound) progress = Read();
  }
  serving_ = false;
  Flush();
  return progress.ok() ? failure_ : progress.status();
}

Result<bool> Stream::TakeHello() {
  if (!Cipher::MayBeHello(buffered())) return Violation("does not speak the peer protocol");
  if (buffered().size() < Cipher::kHelloBytes) return false;
  if (role_ == Role::kListener) Queue(cipher_.hello());
  RDMAREG_TRY(cipher_.Agree(buffered().substr(0, Cipher::kHelloBytes)));
  start_ += Cipher::kHelloBytes;
  if (role_ == Role::kDialler) Send(first_);
  return agreed_ = true;
}

Result<bool> Stream::TakeMessage(Receiver& receiver) {
  Length length = 0;
  if (buffered().size() < sizeof length) return false;
  std::memcpy(&length, buffered().data(), sizeof length);
  const size_t limit = role_ == Role::kListener ? established_ ? kMaxRequestBytes : kMaxFirstRequest
                       : established_           ? kMaxReplyBytes
                                                : kMaxFirstReply;
  if (length < Cipher::kTagBytes || length - Cipher::kTagBytes > limit) return Refuse();
  if (buffered().size() - sizeof length < length) return false;

  const auto message = cipher_.Open({input_.data() + start_ + sizeof length, length});
  if (!message || (message->empty() && !established_)) return Refuse();
  start_ += sizeof length + length;
  established_ = true;
  heard_at_ = Clock::now();
  if (!message->empty()) RDMAREG_TRY(receiver.OnMessage(*message));
  in_payload_ = skip_ > 0 || !payload_.parts.empty();
  return true;
}

Status Stream::Refuse() {
  if (established_) return Violation("sent a message that is damaged or too long");
  if (role_ == Role::kListener) Queue(std::string(sizeof(Length), '\0'));
  return WrongSecret();
}

void Stream::Expect(Payload payload) {
  payload_ = std::move(payload);
  next_ = 0;
}

void Stream::SkipRest() {
  for (const iovec& part : std::span(payload_.parts).subspan(next_)) skip_ += part.iov_len;
  Expect({});
}

Result<bool> Stream::TakePayload(Receiver& receiver) {
  const size_t skipped = std::min<uint64_t>(skip_, buffered().size());
  skip_ -= skipped;
  start_ += skipped;
  while (next_ < payload_.parts.size() && !buffered().empty()) {
    const iovec& part = payload_.parts[next_];
    const size_t taken = buffered().copy(static_cast<char*>(part.iov_base), part.iov_len);
    start_ += taken;
    Consume(payload_.parts, next_, taken);
  }
  if (skip_ > 0 || next_ < payload_.parts.size()) return false;
  in_payload_ = false;
  Expect({});
  RDMAREG_TRY(receiver.OnPayload());
  return true;
}

// The dialler may have failed its transfers by now, and then their bytes must not land.
Status Stream::CheckNotHeldUp() const {
  if (role_ != Role::kListener || !established_ || Clock::now() - spoke_at_ < kMaxSilence)
    return {};
  return Fail(Reason::kPeer, "this process has been held up for too long to answer it");
}

// A payload goes straight to its memory, and whatever follows it to the buffer.
Result<bool> Stream::Read() {
  RDMAREG_TRY(CheckNotHeldUp());
  if (start_ > 0) std::memmove(input_.data(), buffered().data(), buffered().size());
  end_ -= std::exchange(start_, 0);
  // The buffer grows only as a long message really arrives, and shrinks after it.
  if (end_ == input_.size()) {
    input_.resize(2 * end_);
  } else if (end_ == 0 && established_ && input_.size() != kUsualBuffer) {
    input_ = std::vector<char>(kUsualBuffer);
  }

  std::array<iovec, kMaxSliceRanges + 1> parts;
  const auto rest = std::span(payload_.parts).subspan(next_);
  *std::ranges::copy(rest, parts.begin()).out = {input_.data() + end_, input_.size() - end_};
  const ssize_t got = readv(socket_.get(), parts.data(), static_cast<int>(rest.size() + 1));
  if (got == 0) return Fail(Reason::kPeer, "it closed the connection");
  if (got < 0) {
    if (errno == EAGAIN || errno == EINTR) return false;
    return Status(Reason::kPeer, ErrnoText(errno));
  }
  RDMAREG_TRY(CheckNotHeldUp());  // It may have been stopped just before the call.
  end_ += Consume(payload_.parts, next_, got);
  if (established_) heard_at_ = Clock::now();
  return true;
}

}  // namespace rdmareg::client::peer
