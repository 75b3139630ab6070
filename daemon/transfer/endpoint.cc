#include "daemon/transfer/endpoint.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "daemon/support/error.h"
#include "daemon/support/log.h"
#include "daemon/transfer/lock_before.h"
#include "daemon/transfer/ring_poller.h"
#include "proto/operation.h"

namespace rdmareg {
namespace {

// About what a driver pins for one place in a queue, with room for kMaxGather pieces.
constexpr uint64_t kQueueEntryBytes = 512;

std::atomic<EndpointId> next_id = 1;

absl::Status StatusOf(proto::Fault fault, const std::string& detail = "") {
  if (fault == proto::Fault::kFlushed) {
    return Error(Reason::kPeer,
                 "the NIC stopped the queue pair, most likely because the peer used a bad key or "
                 "range; connect both sides again");
  }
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
  const absl::MutexLock control(&control_);
  DetachLocked();
  queue_pair_ = nullptr;
  completions_ = nullptr;
  domain_ = nullptr;
  charges_.clear();
}

absl::StatusOr<std::vector<UniqueFd>> Endpoint::Attach(EndpointUser user) {
  const absl::MutexLock control(&control_);
  RETURN_IF_ERROR(CheckOpen());
  const EndpointInfo info = Describe();
  if (info.client != 0) {
    return Error(Reason::kBusy, "endpoint %d is in use; close it, or wait for its client to", id_);
  }

  std::vector<UniqueFd> fds;
  if (user.queue != nullptr) {
    ASSIGN_OR_RETURN(EndpointRings rings,
                     EndpointRings::Create(tenant_->quota(), settings_.send_entries,
                                           settings_.receive_entries, fds));
    auto poller = std::make_unique<RingPoller>(
        RingPoller::Context{
            .endpoint = id_,
            .domain = *domain_,
            .queue_pair = *queue_pair_,
            .completions = *completions_,
            .leases = *user.leases,
            .stats = tenant_->stats(),
            .rules = settings_.rules,
            .send_depth = settings_.send_depth,
            .receive_depth = settings_.receive_entries,
            .on_failure = [this](proto::Fault fault,
                                 const std::string& detail) { Fail(StatusOf(fault, detail)); }},
        std::move(rings), std::move(user.queue), PollerState(info.state));
    RETURN_IF_ERROR(user.thread->Add(*poller, user.client));
    thread_ = std::move(user.thread);
    poller_ = std::move(poller);
  }
  const absl::MutexLock lock(&mu_);
  info_.client = user.client;
  on_failure_ = std::move(user.on_failure);
  return fds;
}

void Endpoint::Detach() {
  const absl::MutexLock control(&control_);
  DetachLocked();
}

void Endpoint::DetachLocked() {
  {
    const absl::MutexLock lock(&mu_);
    info_.client = 0;
    on_failure_ = nullptr;
  }
  if (poller_ == nullptr) return;
  thread_->Remove(*poller_);
  while (poller_->on_nic() && poller_->PollCompletions() > 0) continue;
  if (poller_->on_nic()) {
    MarkFailed(Error(Reason::kFlushed, "its client left with operations in flight"));
    Flush().IgnoreError();
  }
  poller_ = nullptr;
  thread_ = nullptr;
}

absl::Status Endpoint::Connect(const EndpointAddress& peer) {
  const absl::MutexLock control(&control_);
  RETURN_IF_ERROR(CheckOpen());
  // Whatever can be refused is refused first, so that a working connection survives bad input.
  ASSIGN_OR_RETURN(Connection connection, ConnectionTo(peer, settings_, *tenant_->policy()));
  RETURN_IF_ERROR(CurrentRoute(settings_, /*may_change=*/false).status());

  const Pause pause(*this);
  if (Describe().state != EndpointState::kUnconnected) RETURN_IF_ERROR(Clear());
  RETURN_IF_ERROR(Reroute(/*may_change=*/false));
  connection.gid_index = settings_.route.gid.index;
  connection.pkey_index = settings_.route.pkey_index;
  if (absl::Status status = queue_pair_->Connect(connection); !status.ok()) {
    Clear().IgnoreError();
    return status;
  }
  const absl::MutexLock lock(&mu_);
  if (info_.state == EndpointState::kFailed) return info_.failure;
  info_.state = EndpointState::kConnected;
  info_.peer = peer;
  info_.path_mtu = connection.mtu;
  return absl::OkStatus();
}

absl::Status Endpoint::Reset() {
  const absl::MutexLock control(&control_);
  RETURN_IF_ERROR(CheckOpen());
  const Pause pause(*this);
  RETURN_IF_ERROR(Clear());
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
  tenant_->workers().Post([self = shared_from_this()] {
    const absl::MutexLock control(&self->control_);
    self->revocation_waits_ = false;
    self->EndRevokedLocked();
  });
}

void Endpoint::EndRevokedLocked() {
  const Pause pause(*this);
  if (poller_ == nullptr || !poller_->UsesRevokedLease()) return;
  MarkFailed(StatusOf(proto::Fault::kRevokedLease));
  Flush().IgnoreError();
}

EndpointInfo Endpoint::Describe() const {
  const absl::MutexLock lock(&mu_);
  return info_;
}

void Endpoint::Fail(const absl::Status& why) {
  if (!MarkFailed(why)) return;
  tenant_->workers().Post([weak = weak_from_this()] {
    const std::shared_ptr<Endpoint> self = weak.lock();
    if (self == nullptr) return;
    const absl::MutexLock control(&self->control_);
    // The client may have been quicker, and have closed it or connected it again.
    if (self->queue_pair_ == nullptr || self->Describe().state != EndpointState::kFailed) return;
    const Pause pause(*self);
    self->Flush().IgnoreError();
  });
}

void Endpoint::CheckAddress() {
  absl::Status intact;
  {
    const absl::MutexLock lock(&mu_);
    if (info_.state == EndpointState::kConnected) intact = CheckIntact(route_);
  }
  if (!intact.ok()) Fail(intact);
}

bool Endpoint::MarkFailed(const absl::Status& why) {
  const absl::MutexLock lock(&mu_);
  if (std::exchange(info_.state, EndpointState::kFailed) == EndpointState::kFailed) return false;
  info_.failure = why;
  // Under the lock, so that none is running once the client has detached.
  if (on_failure_) on_failure_(info_);
  return true;
}

absl::Status Endpoint::CheckOpen() const {
  if (queue_pair_ != nullptr) return device_->CheckAlive();
  return Error(Reason::kNotFound, "endpoint %d has been closed", id_);
}

absl::Status Endpoint::Flush() {
  const auto drain = [poller = poller_.get()] {
    while (poller != nullptr && poller->PollCompletions() > 0) continue;
  };
  if (poller_ != nullptr) poller_->set_state(RingPoller::State::kFailed);
  // Only a reset says at once that the NIC has let go, but it may discard results: take them first.
  queue_pair_->ToError().IgnoreError();
  drain();
  absl::Status status = queue_pair_->Reset();
  if (!status.ok()) Log(Severity::kWarning, "endpoint %d: %s", id_, status.message());
  drain();
  if (poller_ != nullptr) poller_->FlushAll();
  return status;
}

absl::Status Endpoint::Clear() {
  if (absl::Status status = Flush(); !status.ok()) {
    MarkFailed(status);
    return status;
  }
  const absl::MutexLock lock(&mu_);
  info_.state = EndpointState::kUnconnected;
  info_.failure = absl::OkStatus();
  info_.peer.reset();
  info_.path_mtu = 0;
  return absl::OkStatus();
}

absl::Status Endpoint::Reroute(bool may_change) {
  ASSIGN_OR_RETURN(settings_.route, CurrentRoute(settings_, may_change));
  const absl::MutexLock lock(&mu_);
  if (!may_change && queue_pair_->number() != info_.address.qp_number) {
    return Error(Reason::kStale,
                 "%s cannot use a queue pair twice; reset the endpoint and give the peer its new "
                 "address",
                 device_->name());
  }
  route_ = settings_.route;
  info_.gid_index = settings_.route.gid.index;
  info_.address.gid = settings_.route.gid.gid;
  info_.address.lid = settings_.route.port.lid;
  info_.address.qp_number = queue_pair_->number();
  info_.address.mtu = std::min(settings_.connection.mtu, settings_.route.port.mtu);
  return absl::OkStatus();
}

}  // namespace rdmareg
