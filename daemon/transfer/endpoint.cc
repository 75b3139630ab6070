#include "daemon/transfer/endpoint.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/time/clock.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"
#include "daemon/transfer/ring_poller.h"
#include "proto/operation.h"

namespace rdmareg {
namespace {

// About what a driver pins for one place in a queue, with room for kMaxGather pieces.
constexpr uint64_t kQueueEntryBytes = 512;

// A flushed completion can arrive before the event that gives its cause.
constexpr absl::Duration kEventDelay = absl::Milliseconds(100);
// For this long after a link has gone down, it is taken to be the cause of a flush.
constexpr absl::Duration kLinkLossWindow = absl::Seconds(10);

std::atomic<EndpointId> next_id = 1;

absl::Status StatusOf(proto::Fault fault, const std::string& detail = "") {
  const proto::FaultInfo info = proto::Describe(fault);
  if (detail.empty()) return MakeError(info.reason, info.message);
  if (fault == proto::Fault::kDevice) {
    return Error(Reason::kDevice, "the NIC failed (%s); see the kernel's log", detail);
  }
  return Error(info.reason, "%s (%s)", info.message, detail);
}

RingPoller::State PollerState(EndpointState state) {
  if (state == EndpointState::kFailed) return RingPoller::State::kFailed;
  return state == EndpointState::kConnected ? RingPoller::State::kConnected
                                            : RingPoller::State::kUnconnected;
}

}  // namespace

bool LockBefore(absl::Mutex& mutex, absl::Time deadline) {
  while (!mutex.TryLock()) {
    if (absl::Now() >= deadline) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

const char* NameOf(EndpointState state) {
  if (state == EndpointState::kFailed) return "failed";
  return state == EndpointState::kConnected ? "connected" : "unconnected";
}

// Takes the poller, if there is one, from its thread, and gives it back in the endpoint's new
// state.
class Endpoint::Pause {
 public:
  explicit Pause(Endpoint& endpoint) ABSL_EXCLUSIVE_LOCKS_REQUIRED(endpoint.control_)
      : endpoint_(endpoint), thread_(endpoint.thread_.get()), poller_(endpoint.poller_.get()) {
    if (poller_ != nullptr) thread_->Pause(*poller_);
  }
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
  ~Pause() {
    if (poller_ == nullptr) return;
    poller_->set_state(PollerState(endpoint_.Describe().state));
    thread_->Resume(*poller_);
  }

 private:
  Endpoint& endpoint_;
  RingThread* const thread_;
  RingPoller* const poller_;
};

Endpoint::Endpoint(std::shared_ptr<Tenant> tenant, std::shared_ptr<Domain> domain,
                   EndpointSettings settings)
    : id_(next_id++),
      tenant_(std::move(tenant)),
      device_(settings.route.device),
      port_stats_(tenant_->stats().OnPort({device_->name(), settings.route.port.number})),
      settings_(std::move(settings)),
      domain_(std::move(domain)),
      info_{.id = id_,
            .tenant = tenant_->name(),
            .label = settings_.label,
            .since = absl::Now(),
            .device = device_->name(),
            .port = settings_.route.port.number,
            .address = {.transport = settings_.transport,
                        .psn = settings_.connection.local_psn,
                        .read_depth = settings_.connection.reads_in},
            .rules = settings_.rules} {}

Endpoint::~Endpoint() { Close(); }

absl::Status Endpoint::Open() {
  const absl::MutexLock control(&control_);
  Quota& quota = tenant_->quota();
  const uint32_t depth = settings_.send_depth + settings_.receive_entries;
  ASSIGN_OR_RETURN(charges_.emplace_back(), quota.Reserve(Resource::kEndpoints));
  ASSIGN_OR_RETURN(charges_.emplace_back(), quota.Reserve(Resource::kDescriptors));
  ASSIGN_OR_RETURN(charges_.emplace_back(),
                   quota.Reserve(Resource::kHostBytes, depth * kQueueEntryBytes));
  // A completion queue of its own cannot overrun, and lets the endpoint change hands.
  ASSIGN_OR_RETURN(completions_, domain_->CreateCompletionQueue(depth));
  ASSIGN_OR_RETURN(queue_pair_,
                   domain_->CreateQueuePair({.transport = settings_.transport,
                                             .send_completions = completions_,
                                             .receive_completions = completions_,
                                             .send_depth = settings_.send_depth,
                                             .receive_depth = settings_.receive_entries,
                                             .send_sges = settings_.rules.max_gather,
                                             .receive_sges = settings_.rules.max_gather,
                                             .port = settings_.route.port.number,
                                             .pkey_index = settings_.route.pkey_index,
                                             .tag = id_}));
  return Reroute(/*may_change=*/true);
}

void Endpoint::Close() {
  CountPeerTraffic();
  const absl::MutexLock control(&control_);
  DetachLocked(/*force=*/true).IgnoreError();
  queue_pair_ = nullptr;
  completions_ = nullptr;
  domain_ = nullptr;
  charges_.clear();
  const absl::MutexLock lock(&mu_);
  unattended_ = false;
}

absl::StatusOr<std::vector<UniqueFd>> Endpoint::Attach(EndpointUser user) {
  const absl::MutexLock control(&control_);
  RETURN_IF_ERROR(CheckOpen());
  if (Describe().client != 0) {
    return Error(Reason::kBusy, "endpoint %d is in use; close it, or wait for its client to", id_);
  }

  Recover();  // The new client may have been quicker than the worker.
  client_ended_ = false;

  std::vector<UniqueFd> fds;
  if (user.queue != nullptr) {
    ASSIGN_OR_RETURN(EndpointRings rings,
                     EndpointRings::Create(tenant_->quota(), settings_.send_entries,
                                           settings_.receive_entries, fds));
    auto poller = std::make_unique<RingPoller>(
        RingPoller::Context{.endpoint = id_,
                            .domain = *domain_,
                            .queue_pair = *queue_pair_,
                            .completions = *completions_,
                            .leases = *user.leases,
                            .tenant_stats = tenant_->stats(),
                            .client_stats = *user.stats,
                            .port_stats = port_stats_,
                            .queue_depth = queue_depth_,
                            .sequence = sequence_,
                            .client_ended = client_ended_,
                            .rules = settings_.rules,
                            .send_depth = settings_.send_depth,
                            .receive_depth = settings_.receive_entries,
                            .on_failure =
                                [this](const RingPoller::Failure& failure) {
                                  const absl::MutexLock lock(&mu_);
                                  if (failure.fault == proto::Fault::kFlushed)
                                    return FailAfterFlush();
                                  Fail({StatusOf(failure.fault, failure.detail), failure.refusal});
                                }},
        std::move(rings), std::move(user.queue), PollerState(Describe().state));
    RETURN_IF_ERROR(user.thread->Add(*poller, *device_, *tenant_, *user.stats));
    thread_ = std::move(user.thread);
    poller_ = std::move(poller);
  }
  const absl::MutexLock lock(&mu_);
  info_.client = user.client;
  unattended_ = false;
  on_failure_ = std::move(user.on_failure);
  return fds;
}

absl::Status Endpoint::Detach(bool force) {
  const absl::MutexLock control(&control_);
  return DetachLocked(force);
}

absl::Status Endpoint::DetachLocked(bool force) {
  FailureListener listener;
  {
    const absl::MutexLock lock(&mu_);
    listener.swap(on_failure_);
  }
  if (poller_ != nullptr) {
    thread_->Pause(*poller_);
    while (poller_->on_nic() && poller_->PollCompletions() > 0) continue;
    if (poller_->on_nic()) {
      {
        const absl::MutexLock lock(&mu_);
        MarkFailed({Error(Reason::kFlushed, "its client left with operations in flight")});
      }
      if (absl::Status status = Stop(); poller_->on_nic() && !force) {
        thread_->Resume(*poller_);
        const absl::MutexLock lock(&mu_);
        listener.swap(on_failure_);
        return status;
      }
    }
    thread_->Remove(*poller_);
    if (poller_->on_nic()) queue_pair_ = nullptr;  // Before the operations give up their leases.
    poller_ = nullptr;
    thread_ = nullptr;
    queue_depth_ = 0;
  }
  const absl::MutexLock lock(&mu_);
  info_.client = 0;
  return absl::OkStatus();
}

absl::Status Endpoint::Connect(const EndpointAddress& peer) {
  const absl::MutexLock control(&control_);
  RETURN_IF_ERROR(CheckOpen());
  // Whatever can be refused is refused first, so that a working connection survives bad input.
  ASSIGN_OR_RETURN(const Connection connection, ConnectionTo(peer, settings_, *tenant_->policy()));
  RETURN_IF_ERROR(CurrentRoute(settings_, /*may_change=*/false).status());

  const Pause pause(*this);
  if (Describe().state != EndpointState::kUnconnected) RETURN_IF_ERROR(Clear());
  absl::Status status = Start(peer, connection, std::nullopt);
  address_stale_ = ReasonOf(status) == Reason::kStale;
  return status;
}

absl::Status Endpoint::Reset() {
  const absl::MutexLock control(&control_);
  RETURN_IF_ERROR(CheckOpen());
  const Pause pause(*this);
  RETURN_IF_ERROR(Clear());
  // Only once Connect has said so, since until then the program takes the address to be the same.
  if (address_stale_) RETURN_IF_ERROR(queue_pair_->Recreate());
  address_stale_ = false;
  // With the link down there is no other address to take, and Connect will say so.
  Reroute(/*may_change=*/true).IgnoreError();
  return absl::OkStatus();
}

void Endpoint::EndRevokedOperations(absl::Time deadline) {
  if (LockBefore(control_, deadline)) {
    EndRevokedLocked();
    control_.Unlock();
    return;
  }
  if (revocation_waits_.exchange(true)) return;
  PostLocked([](Endpoint& self) {
    self.control_.AssertHeld();
    self.revocation_waits_ = false;
    self.EndRevokedLocked();
  });
}

void Endpoint::EndRevokedLocked() {
  const Pause pause(*this);
  if (poller_ == nullptr || !poller_->UsesRevokedLease()) return;
  {
    const absl::MutexLock lock(&mu_);
    MarkFailed({StatusOf(proto::Fault::kRevokedLease)});
  }
  Stop().IgnoreError();
}

EndpointInfo Endpoint::Describe() const {
  const absl::MutexLock lock(&mu_);
  EndpointInfo info = info_;
  info.queue_depth = queue_depth_;
  return info;
}

void Endpoint::CountPeerTraffic() {
  if (!control_.TryLock()) return;
  if (connected_ && queue_pair_ != nullptr) {
    if (const auto status = queue_pair_->Query(); status.ok())
      CountPeerPackets(status->expected_psn);
  }
  control_.Unlock();
}

// NICs keep no counters for a queue pair, but each packet that a peer causes uses up one PSN.
void Endpoint::CountPeerPackets(uint32_t expected_psn) {
  const uint64_t packets = (expected_psn - std::exchange(counted_psn_, expected_psn)) & kPsnMask;
  if (settings_.transport != Transport::kRc) return;  // UC takes up any PSN.
  port_stats_.peer_packets += packets;
  port_stats_.peer_bytes += packets * sequence_.mtu;
}

void Endpoint::OnDeviceEvent(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  const absl::MutexLock lock(&mu_);
  switch (event.kind) {
    case Kind::kFatal:
    case Kind::kRemoved:
      return Fail({MakeError(Reason::kDevice, event.what)});
    case Kind::kQueuePairError: {
      if (event.queue_pair_tag != id_) return;
      const Failure failure = {MakeError(Reason::kPeer, event.what), event.refusal};
      if (unexplained_) return Fail(failure);
      return PostLocked([failure](Endpoint& self) {
        self.control_.AssertHeld();
        self.FailIfInError(failure);
      });
    }
    case Kind::kPortDown:
      // This fails nothing by itself: RC rides out a short outage, unless the driver gives up.
      if (event.port != info_.port) return;
      link_lost_ = absl::Now();
      if (unexplained_) FailAfterFlush();
      return;
    case Kind::kAddressChange:
    case Kind::kPortUp:
      if (info_.state == EndpointState::kConnected || unexplained_) {
        if (absl::Status intact = CheckIntact(route_); !intact.ok()) Fail({std::move(intact)});
      } else if (unattended_) {
        PostLocked(&Endpoint::StopIfFailed);
      }
      return;
    case Kind::kAdded:
      return;
  }
}

void Endpoint::ServeUnattended() {
  const absl::MutexLock lock(&mu_);
  unattended_ = info_.client == 0;
  if (info_.state == EndpointState::kFailed) PostLocked(&Endpoint::StopIfFailed);
}

bool Endpoint::PollUnattended() {
  const absl::MutexLock lock(&mu_);
  if (!unattended_ || device_->caps().refusal_events) return false;
  if (info_.state != EndpointState::kConnected || poll_waits_.exchange(true)) return true;
  PostLocked([](Endpoint& self) {
    self.control_.AssertHeld();
    self.poll_waits_ = false;
    self.FailIfInError({.unexplained = true});
  });
  return true;
}

void Endpoint::PostLocked(std::function<void(Endpoint&)> step) {
  tenant_->workers().PostRelease([weak = weak_from_this(), step = std::move(step)] {
    const std::shared_ptr<Endpoint> self = weak.lock();
    if (self == nullptr) return;
    const absl::MutexLock control(&self->control_);
    if (self->queue_pair_ != nullptr) step(*self);
  });
}

void Endpoint::Fail(const Failure& failure) {
  if (!MarkFailed(failure)) return;
  tenant_->workers().PostRelease([weak = weak_from_this(), deadline = absl::Now() + kEventDelay] {
    const std::shared_ptr<Endpoint> self = weak.lock();
    if (self == nullptr) return;
    const auto explained = [&]() ABSL_SHARED_LOCKS_REQUIRED(self->mu_) {
      return !self->unexplained_;
    };
    self->mu_.LockWhenWithDeadline(absl::Condition(&explained), deadline);
    self->mu_.Unlock();
    const absl::MutexLock control(&self->control_);
    if (self->queue_pair_ != nullptr) self->StopIfFailed();
  });
}

void Endpoint::FailAfterFlush() {
  if (LinkWasLost()) {
    return Fail({Error(Reason::kDevice,
                       "the NIC stopped the queue pair when port %d of %s lost its link; connect "
                       "both sides again when the link is up",
                       info_.port, info_.device)});
  }
  // A NIC that has no event for a refusal stops a queue pair in silence for little else.
  Fail({.status =
            Error(Reason::kPeer,
                  "the NIC stopped the queue pair and gave no reason; it may have refused a "
                  "request of the peer's, or lost its way to the peer; connect both sides again"),
        .refusal = !device_->caps().refusal_events,
        .unexplained = true});
}

bool Endpoint::MarkFailed(const Failure& failure) {
  const bool first = std::exchange(info_.state, EndpointState::kFailed) != EndpointState::kFailed;
  if (!first && !unexplained_) return false;
  info_.failure = failure.status;
  refusal_ = failure.refusal;
  unexplained_ = true;
  if (!failure.unexplained) Announce();
  return first;
}

void Endpoint::Announce() {
  // Under the lock, so that none is running once the client has detached.
  if (std::exchange(unexplained_, false) && on_failure_ && !client_ended_) on_failure_(info_);
}

bool Endpoint::LinkWasLost() const {
  return absl::Now() - link_lost_ < kLinkLossWindow ||
         std::ranges::any_of(device_->ports(), [number = info_.port](const Port& port) {
           return port.number == number && !port.active;
         });
}

void Endpoint::FailIfInError(const Failure& failure) {
  if (!connected_) return;
  const absl::StatusOr<QueuePairStatus> status = queue_pair_->Query();
  if (status.ok() && !status->in_error) return;
  const absl::MutexLock lock(&mu_);
  failure.unexplained ? FailAfterFlush() : Fail(failure);
}

absl::Status Endpoint::CheckOpen() const {
  if (queue_pair_ != nullptr) return device_->CheckAlive();
  return Error(Reason::kNotFound, "endpoint %d has been closed", id_);
}

void Endpoint::StopIfFailed() {
  // The client may have been quicker, and have connected it again.
  if (Describe().state != EndpointState::kFailed) return;
  const Pause pause(*this);
  if (!Stop().ok()) return;
  if (const absl::MutexLock lock(&mu_); !unattended_) return;
  Recover();
}

void Endpoint::Recover() {
  EndpointAddress peer;
  {
    const absl::MutexLock lock(&mu_);
    if (info_.state != EndpointState::kFailed || !info_.peer) return;
    peer = *info_.peer;
  }
  const absl::Status status = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_) {
    ASSIGN_OR_RETURN(const Connection connection,
                     ConnectionTo(peer, settings_, *tenant_->policy()));
    RETURN_IF_ERROR(CurrentRoute(settings_, /*may_change=*/false).status());
    if (connected_) RETURN_IF_ERROR(Stop());
    return Start(peer, connection, resume_);
  }();
  if (!status.ok()) {
    Log(Severity::kWarning, "kept endpoint %d has failed: %s", id_, status.message());
  }
}

absl::Status Endpoint::Stop() {
  const auto drain = [poller = poller_.get()] {
    while (poller != nullptr && poller->PollCompletions() > 0) continue;
  };
  {
    const absl::MutexLock lock(&mu_);
    Announce();
  }
  if (poller_ != nullptr) {
    poller_->set_state(RingPoller::State::kFailed);
    poller_->ResumeReports();
  }
  // Only a reset says at once that the NIC has let go, but it may discard results: take them first.
  if (std::exchange(connected_, false)) {
    EndConnection();
  } else {
    queue_pair_->ToError().IgnoreError();
  }
  drain();
  absl::Status status = queue_pair_->Reset();
  if (!status.ok()) {
    Log(Severity::kWarning, "endpoint %d: %s", id_, status.message());
    if (queue_pair_->Recreate().ok()) status = absl::OkStatus();
  }
  drain();
  // A NIC that has gone fails every call, and reaches no memory.
  if (poller_ != nullptr && (status.ok() || !device_->CheckAlive().ok())) poller_->FlushAll();
  return status;
}

// Moves the queue pair to the error state, and notes where its PSNs have got to.
void Endpoint::EndConnection() {
  const bool sending = poller_ != nullptr && poller_->sends_on_nic();
  const absl::StatusOr<QueuePairStatus> before = queue_pair_->Query();
  const bool stopped = queue_pair_->ToError().ok();
  const absl::StatusOr<QueuePairStatus> after = queue_pair_->Query();
  std::optional<uint32_t> expected_psn;
  if (after.ok()) {
    expected_psn = after->expected_psn;
    CountPeerPackets(*expected_psn);
  }

  const absl::MutexLock lock(&mu_);
  // One that fails with nothing to send has refused a request, whether or not we have heard yet.
  const bool in_error = before.ok() && before->in_error;
  const bool unheard = in_error && !sending && !LinkWasLost() &&
                       (info_.failure.ok() || ReasonOf(info_.failure) == Reason::kFlushed);
  if (info_.peer) history_.Record(*info_.peer, sequence_, expected_psn, refusal_ || unheard);

  resume_.reset();
  if (!before.ok() || in_error || refusal_ || !stopped || !expected_psn) return;
  if (!sending) {
    resume_ = {sequence_, *expected_psn};
  } else if (sequence_.high_water() <= kMaxRewind) {
    // There is no telling how many of its last packets arrived, so this direction starts again.
    resume_ = {{.padded_to = sequence_.high_water()}, *expected_psn};
  }
}

absl::Status Endpoint::Clear() {
  absl::Status status = Stop();
  resume_.reset();
  const absl::MutexLock lock(&mu_);
  info_.peer.reset();
  info_.path_mtu = 0;
  if (!status.ok()) {
    MarkFailed({status});
    return status;
  }
  info_.state = EndpointState::kUnconnected;
  info_.failure = absl::OkStatus();
  refusal_ = unexplained_ = false;
  return absl::OkStatus();
}

absl::Status Endpoint::Start(const EndpointAddress& peer, Connection connection,
                             std::optional<ResumePoint> resume) {
  RETURN_IF_ERROR(Reroute(/*may_change=*/false));
  if (!resume) {
    ASSIGN_OR_RETURN(const uint64_t padding, history_.PaddingFor(peer));
    resume = {{.padded_to = padding}, connection.remote_psn};
  }
  sequence_ = resume->sequence;
  sequence_.mtu = connection.mtu;
  if (settings_.transport == Transport::kUc) sequence_.padded_to = 0;  // It has no duplicates.
  connection.local_psn = (connection.local_psn + sequence_.posted) & kPsnMask;
  connection.remote_psn = counted_psn_ = resume->expected_psn;
  connection.gid_index = settings_.route.gid.index;
  connection.pkey_index = settings_.route.pkey_index;
  if (absl::Status status = queue_pair_->Connect(connection); !status.ok()) {
    if (const absl::Status stopped = Stop(); !stopped.ok()) {
      const absl::MutexLock lock(&mu_);
      MarkFailed({stopped});
    }
    return status;
  }
  connected_ = true;
  const absl::MutexLock lock(&mu_);
  info_.state = EndpointState::kConnected;
  info_.failure = absl::OkStatus();
  info_.peer = peer;
  info_.path_mtu = connection.mtu;
  refusal_ = unexplained_ = false;
  // An event that came during the call found no connection to fail.
  absl::Status intact = device_->CheckAlive();
  intact.Update(CheckIntact(route_));
  if (!intact.ok()) Fail({intact});
  return intact;
}

absl::Status Endpoint::Reroute(bool may_change) {
  ASSIGN_OR_RETURN(settings_.route, CurrentRoute(settings_, may_change));
  const absl::MutexLock lock(&mu_);
  if (!may_change && queue_pair_->number() != info_.address.qp_number) {
    return Error(Reason::kStale,
                 "%s could not reset the queue pair, which has been replaced; reset the endpoint "
                 "and give the peer its new "
                 "address",
                 device_->name());
  }
  if (queue_pair_->number() != info_.address.qp_number) history_ = {};
  route_ = settings_.route;
  info_.gid_index = settings_.route.gid.index;
  info_.address.gid = settings_.route.gid.gid;
  info_.address.lid = settings_.route.port.lid;
  info_.address.qp_number = queue_pair_->number();
  info_.address.mtu = std::min(settings_.connection.mtu, settings_.route.port.mtu);
  return absl::OkStatus();
}

}  // namespace rdmareg
