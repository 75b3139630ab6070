#include "client/wire/connection.h"

#include <linux/futex.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstring>

#include "base/printable.h"
#include "client/wire/channel.h"
#include "client/wire/dial.h"
#include "client/wire/frame_socket.h"

namespace rdmareg::client {
namespace {

constexpr size_t kMaxRequestBytes = 1 << 20;
constexpr std::chrono::milliseconds kPatienceForRoom{200};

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

Connection::Connection(Settings settings, std::shared_ptr<EventNotifier> notifier)
    : serial_(next_serial++), settings_(std::move(settings)), notifier_(std::move(notifier)) {}

Connection::~Connection() = default;

Result<std::shared_ptr<Connection>> Connection::Open(const Settings& settings,
                                                     std::shared_ptr<EventNotifier> notifier) {
  Settings found = settings;
  found.directory = SocketDirectory(settings.directory);
  std::shared_ptr<Connection> connection(new Connection(std::move(found), std::move(notifier)));
  RDMAREG_TRY(connection->Handshake());
  RDMAREG_LOG("connected to %s as client %" PRIu64 " of epoch %" PRIx64,
              connection->settings_.directory.c_str(), connection->welcome_.client,
              connection->epoch());
  return connection;
}

Status Connection::Handshake() {
  const Deadline deadline = NewDeadline();
  RDMAREG_ASSIGN(PrivateFd frames, Dial(settings_.directory, "fd.sock", SOCK_SEQPACKET, deadline));
  frames_ = std::make_unique<FrameSocket>(std::move(frames), *notifier_);
  auto greeting = frames_->Greet(proto::kFeatureReleaseFrames | proto::kFeaturePlacementLoss |
                                     (settings_.direct ? proto::kFeatureDirect : 0),
                                 deadline);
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
  if (settings_.direct && !direct()) {
    return Fail(Reason::kDenied,
                "the daemon did not grant direct mode; ask the operator to allow it for this "
                "tenant, or connect without it and use brokered endpoints");
  }
  RDMAREG_ASSIGN(liveness_, MapPage<proto::LivenessPage>(greeting->pages[0]));
  RDMAREG_ASSIGN(status_, MapPage<proto::StatusPage>(greeting->pages[1]));
  greeting->pages.clear();

  RDMAREG_ASSIGN(PrivateFd calls, Dial(settings_.directory, "rpc.sock", SOCK_STREAM, deadline));
  channel_ = std::make_unique<Channel>(
      std::move(calls),
      Channel::Settings{settings_.directory, std::string(welcome_.token, sizeof welcome_.token),
                        welcome_.window, settings_.first_stream_id},
      *notifier_);
  return {};
}

size_t Connection::max_descriptors() const {
  return std::min<size_t>(welcome_.window, kMaxPacketFds);
}

Result<std::vector<uint8_t>> Connection::Call(const char* path, const std::string& request,
                                              const CallOptions& options, const LateHandler& late) {
  RDMAREG_TRY(Check());
  // The daemon would refuse it too, but ends a connection that sends far more.
  if (request.size() > kMaxRequestBytes) {
    return Fail(Reason::kInvalid,
                "the request has %zu bytes, and the daemon takes %zu; shorten its names and lists",
                request.size(), kMaxRequestBytes);
  }
  const Deadline deadline = NewDeadline() + options.extra_time;
  // The call may need the quota or the name that a release gives back.
  AwaitReleasesBriefly(std::min(timeout() / 2, Clock::duration(std::chrono::seconds(1))));
  Backoff busy(Clock::now() + options.repeat_while_busy);
  for (InterruptPoll interrupt;;) {
    Channel::Rpc rpc{.path = path,
                     .body = request,
                     .credit = options.descriptors.size(),
                     .ordered = options.ordered,
                     .releases = options.releases,
                     .late = late};
    if (!options.descriptors.empty()) {
      rpc.prepare = [&] { return frames_->Send(options.first_id, options.descriptors, deadline); };
    }
    Channel::Outcome outcome = channel_->Call(std::move(rpc), deadline);
    RDMAREG_LOG("%s: %s", path, ReasonName(outcome.status().reason()));
    if (outcome.ok()) return outcome;
    const Status failure = Explain(outcome.status(), path);  // This also returns credit.
    if (failure.reason() != Reason::kBusy || !busy.Sleep()) return failure;
    RDMAREG_TRY(interrupt.Check());
  }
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
  const MutexLock lock(mutex_);
  return why_closed_;
}

bool Connection::revoked() const {
  return status().ended.load(std::memory_order_acquire) == static_cast<uint32_t>(Reason::kRevoked);
}

void Connection::Close(const Status& why) {
  {
    const MutexLock lock(mutex_);
    if (closed_) return;
    why_closed_ = why;
    closed_ = true;
  }
  RDMAREG_LOG("disconnected: %s", why.message().c_str());
  frames_->Shutdown();
  channel_->Shutdown();
  notifier_->Signal();
}

void Connection::Post(const char* path, std::string request) {
  channel_->Post(path, std::move(request));
}

uint64_t Connection::SendRelease(std::span<const uint64_t> leases) {
  const uint64_t ticket = frames_->QueueRelease(leases);
  FlushReleases(false);
  return ticket;
}

bool Connection::FlushReleases(bool wait) {
  const uint32_t done = releases_done();
  wait = wait && stalled_at_ != done;
  if (frames_->FlushReleases(wait ? Clock::now() + kPatienceForRoom : Deadline())) return true;
  if (wait) stalled_at_ = done;
  return false;
}

bool Connection::Released(uint64_t ticket) const {
  // The daemon's count wraps, so it is compared by its distance from ours.
  const uint32_t done = releases_done();
  const uint64_t last = frames_->last_release();
  return static_cast<uint32_t>(last - done) <= last - ticket || !alive();
}

Status Connection::AwaitReleases(Deadline deadline) {
  // Neither the daemon's death nor room on the socket wakes the futex.
  constexpr timespec kPollPeriod{.tv_nsec = 5'000'000};
  const uint64_t ticket = frames_->last_release();
  for (InterruptPoll interrupt(std::chrono::seconds(1));;) {
    const uint32_t done = releases_done();
    if (Released(ticket)) return {};
    if (Clock::now() >= deadline) return Explain(DeadlinePassed(), "/Release");
    RDMAREG_TRY(interrupt.Check());
    FlushReleases(false);
    syscall(SYS_futex, &status().released, FUTEX_WAIT, done, &kPollPeriod);
  }
}

Status Connection::ConfirmReleases() {
  const Deadline deadline = NewDeadline();
  RDMAREG_TRY(AwaitReleases(deadline));
  const Status answered = channel_->AwaitAbandonedReleases(deadline);
  const Status failure = answered.ok() ? answered : Explain(answered, "/Release");
  return alive() ? failure : Status();
}

void Connection::AwaitReleasesBriefly(Clock::duration patience) {
  if (Released(frames_->last_release())) return;
  FlushReleases(false);
  for (uint32_t done = releases_done(); stalled_at_ != done; done = releases_done()) {
    if (AwaitReleases(Clock::now() + patience).reason() != Reason::kTimeout) return;
    stalled_at_ = done;
  }
}

Result<PrivateFd> Connection::TakeDescriptor(uint64_t id) {
  return frames_->Take(id, NewDeadline());
}

void Connection::Poll() {
  FlushReleases(false);
  channel_->Poll();
  if (!frames_->Drain().ok() || !channel_->health().ok()) static_cast<void>(WhyEnded());
}

bool Connection::notified() const { return frames_->notified(); }

bool Connection::TakeNotice() { return frames_->TakeNotice(); }

}  // namespace rdmareg::client
