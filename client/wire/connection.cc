#include "client/wire/connection.h"

#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstring>

#include "base/printable.h"
#include "client/support/log.h"
#include "client/wire/channel.h"
#include "client/wire/dial.h"
#include "client/wire/frame_socket.h"
#include "client/wire/registry.h"

namespace rdmareg::client {
namespace {

std::atomic<uint64_t> next_serial = 1;

template <typename Page>
Result<Mapping> MapPage(const UniqueFd& fd) {
  struct stat file {};
  if (fstat(fd.get(), &file) != 0 || file.st_size < static_cast<off_t>(sizeof(Page))) {
    return Fail(Reason::kProtocol, "the daemon's status page is too short");
  }
  Mapping page = Mapping::Map(fd.get(), 0, sizeof(Page), PROT_READ);
  if (!page) return FailErrno(errno, "cannot map the daemon's status page");
  if (const uint32_t version = page.As<Page>()->version; version != proto::kStatusPageVersion) {
    return Fail(Reason::kVersion, "the daemon's status page has version %u; upgrade the library",
                version);
  }
  return page;
}

}  // namespace

Connection::Connection(Settings settings, std::shared_ptr<Doorbell> doorbell)
    : serial_(next_serial++), settings_(std::move(settings)), doorbell_(std::move(doorbell)) {}

Connection::~Connection() = default;

Result<std::shared_ptr<Connection>> Connection::Open(const Settings& settings,
                                                     std::shared_ptr<Doorbell> doorbell) {
  Settings found = settings;
  found.directory = SocketDirectory(settings.directory);
  std::shared_ptr<Connection> connection(new Connection(std::move(found), std::move(doorbell)));
  RDMAREG_TRY(connection->Handshake());
  RDMAREG_LOG("connected to %s as client %" PRIu64 " of epoch %" PRIx64,
              connection->settings_.directory.c_str(), connection->welcome_.client,
              connection->epoch());
  return connection;
}

Status Connection::Handshake() {
  const Deadline deadline = NewDeadline();
  RDMAREG_ASSIGN(PrivateFd frames, Dial(settings_.directory, "fd.sock", SOCK_SEQPACKET, deadline));
  frames_ = std::make_unique<FrameSocket>(std::move(frames), *doorbell_);
  auto greeting = frames_->Greet(settings_.features, deadline);
  if (const Status& failure = greeting.status(); !failure.ok()) {
    if (failure.reason() == Reason::kTimeout) return Explain(failure, "/the greeting");
    return Fail(failure.reason(), "%s/fd.sock: %s", Printable(settings_.directory).c_str(),
                failure.message().c_str());
  }

  welcome_ = greeting->welcome;
  if (welcome_.protocol < proto::kMinProtocol || welcome_.protocol > proto::kMaxProtocol) {
    return Fail(Reason::kVersion, "the daemon chose protocol %u, but this library has %u to %u",
                welcome_.protocol, proto::kMinProtocol, proto::kMaxProtocol);
  }
  if (greeting->pages.size() < 2 || welcome_.window == 0) {
    return Fail(Reason::kProtocol, "the daemon's greeting is incomplete");
  }
  if ((settings_.features & ~welcome_.features) != 0) {
    return Fail(Reason::kDenied,
                "the daemon did not grant direct mode; ask the operator to allow it for this "
                "tenant, or connect without it and use brokered endpoints");
  }
  RDMAREG_ASSIGN(liveness_, MapPage<proto::LivenessPage>(greeting->pages[0]));
  RDMAREG_ASSIGN(status_, MapPage<proto::StatusPage>(greeting->pages[1]));
  greeting->pages.clear();

  RDMAREG_ASSIGN(PrivateFd calls, Dial(settings_.directory, "rpc.sock", SOCK_STREAM, deadline));
  channel_ = std::make_unique<Channel>(std::move(calls),
                                       std::string(welcome_.token, sizeof welcome_.token),
                                       welcome_.window, *doorbell_);
  return {};
}

size_t Connection::max_descriptors() const {
  return std::min<size_t>(welcome_.window, kMaxPacketFds);
}

Result<Reply<ProtobufCMessage>> Connection::Invoke(const Method<ProtobufCMessage>& method,
                                                   const ProtobufCMessage& request,
                                                   CallOptions<ProtobufCMessage> options) {
  RDMAREG_TRY(Check());
  const Deadline deadline = NewDeadline() + options.extra_time;
  Channel::Request call{.path = method.path,
                        .body = EncodeRequest(request),
                        .credit = options.descriptors.size(),
                        .ordered = options.ordered};
  if (!options.descriptors.empty()) {
    call.prepare = [&] { return frames_->Send(options.first_id, options.descriptors, deadline); };
  }
  if (options.late) {
    call.late = [this, method, undo = std::move(options.late)](std::span<const uint8_t> body) {
      RDMAREG_LOG("%s answered after its deadline", method.path);
      if (const auto reply = DecodeReply(*method.response, body); reply.ok()) undo(*this, **reply);
    };
  }
  const Channel::Outcome outcome = channel_->Call(std::move(call), deadline);
  RDMAREG_LOG("%s: %s", method.path, ReasonName(outcome.status().reason()));
  if (!outcome.ok()) return Explain(outcome.status(), method.path);
  auto reply = DecodeReply(*method.response, *outcome);
  // We cannot tell what the daemon did, so only the end of the session can undo it.
  if (!reply.ok()) Close(reply.status());
  return reply;
}

Status Connection::Explain(const Status& failure, const char* path) {
  if (channel_ != nullptr) {
    // Without either socket nothing could be released, so the loss of one ends the session.
    if (!alive() || !frames_->Drain().ok() || !channel_->health().ok()) return WhyEnded();
  }
  // The daemon's own timeouts, such as a wait for a name, explain themselves.
  if (failure.reason() != Reason::kTimeout || !failure.message().empty()) return failure;
  return Fail(Reason::kTimeout,
              "the daemon at %s did not answer %s within %g s; it may be stopped or overloaded, or "
              "the NIC's driver may hang: see `rdmaregctl status`",
              Printable(settings_.directory).c_str(), std::strrchr(path, '/') + 1,
              std::chrono::duration<double>(settings_.timeout).count());
}

Status Connection::WhyEnded() {
  if (!closed_) {
    Status why = frames_->Drain();
    if (why.ok()) why = channel_->health();
    if (why.ok()) why = Fail(Reason::kUnavailable, "the daemon has died or ended this client");
    Close(Fail(revoked() ? Reason::kRevoked : why.reason(),
               "%s (%s); this client's keys are dead until it reconnects", why.message().c_str(),
               Printable(settings_.directory).c_str()));
  }
  const std::lock_guard lock(mutex_);
  return why_closed_;
}

bool Connection::revoked() const {
  return status().ended.load(std::memory_order_acquire) == static_cast<uint32_t>(Reason::kRevoked);
}

void Connection::Close(const Status& why) {
  {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    why_closed_ = why;
    closed_ = true;
  }
  RDMAREG_LOG("disconnected: %s", why.message().c_str());
  frames_->Shutdown();
  channel_->Shutdown();
  doorbell_->Ring();
}

void Connection::Post(const char* path, const ProtobufCMessage& request) {
  channel_->Post(path, EncodeRequest(request));
}

void Connection::PostRelease(std::span<const uint64_t> leases) {
  for (size_t i = 0; i < leases.size(); i += proto::kMaxBatch) {
    const auto batch = leases.subspan(i, std::min(leases.size() - i, proto::kMaxBatch));
    Post(kRelease.path, ReleaseRequestFor(batch, true).base);
  }
}

Result<PrivateFd> Connection::TakeDescriptor(uint64_t id) {
  return frames_->Take(id, NewDeadline());
}

void Connection::Poll() {
  channel_->Poll();
  if (!frames_->Drain().ok() || !channel_->health().ok()) static_cast<void>(WhyEnded());
}

bool Connection::notified() const { return frames_->notified(); }

bool Connection::TakeNotice() { return frames_->TakeNotice(); }

}  // namespace rdmareg::client
