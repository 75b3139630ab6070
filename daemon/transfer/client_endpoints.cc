#include "daemon/transfer/client_endpoints.h"

#include <utility>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

constexpr uint32_t kQueueEntries = 1024;
// A region's keys must die even if a call on an endpoint hangs. An operation that the NIC then
// still has fails on its dead key, since no later region has the same address.
constexpr absl::Duration kRevocationTimeout = absl::Milliseconds(500);

absl::Status Ended() { return Error(Reason::kUnavailable, "the client has ended"); }

absl::Status Unknown(const char* what, uint64_t id) {
  return Error(Reason::kNotFound, "this client has no %s %d; it may have been closed", what, id);
}

}  // namespace

ClientEndpoints::ClientEndpoints(Transfers& transfers, std::shared_ptr<Tenant> tenant,
                                 uint64_t client, const LeaseTable& leases,
                                 FailureListener on_failure)
    : transfers_(transfers),
      tenant_(std::move(tenant)),
      client_(client),
      leases_(leases),
      on_failure_(std::move(on_failure)) {}

absl::StatusOr<QueueId> ClientEndpoints::CreateQueue(uint32_t entries, std::vector<UniqueFd>& fds) {
  ASSIGN_OR_RETURN(entries, RingSize("the queue's size", entries, kQueueEntries));
  ASSIGN_OR_RETURN(auto queue, CompletionRing::Create(tenant_->quota(), entries, fds));
  const absl::MutexLock lock(&mu_);
  if (closed_) return Ended();
  queues_[next_queue_] = std::move(queue);
  return next_queue_++;
}

absl::Status ClientEndpoints::CloseQueue(QueueId id) {
  decltype(queues_)::node_type doomed;
  const absl::MutexLock lock(&mu_);
  doomed = queues_.extract(id);
  return doomed.empty() ? Unknown("queue", id) : absl::OkStatus();
}

absl::StatusOr<EndpointUser> ClientEndpoints::UserFor(QueueId queue, const Device& device) {
  EndpointUser user = {
      .client = client_, .on_failure = on_failure_, .leases = &leases_, .stats = &stats_};
  const absl::MutexLock lock(&mu_);
  if (closed_) return Ended();
  if (queue == 0) return user;
  const auto found = queues_.find(queue);
  if (found == queues_.end()) return Unknown("queue", queue);
  user.queue = found->second;
  ASSIGN_OR_RETURN(user.thread, transfers_.threads().Acquire(device));
  return user;
}

absl::StatusOr<std::vector<UniqueFd>> ClientEndpoints::Adopt(EndpointHold endpoint, QueueId queue) {
  const absl::MutexLock membership(&membership_);
  ASSIGN_OR_RETURN(EndpointUser user, UserFor(queue, endpoint->device()));
  ASSIGN_OR_RETURN(std::vector<UniqueFd> fds, endpoint->Attach(std::move(user)));
  const EndpointId id = endpoint->id();
  const absl::MutexLock lock(&mu_);
  endpoints_[id] = std::move(endpoint);
  return fds;
}

absl::StatusOr<EndpointHold> ClientEndpoints::Find(EndpointId id) const {
  const absl::MutexLock lock(&mu_);
  const auto found = endpoints_.find(id);
  if (found == endpoints_.end()) return Unknown("endpoint", id);
  return found->second;
}

absl::Status ClientEndpoints::Close(EndpointId id) {
  decltype(endpoints_)::node_type doomed;
  const absl::MutexLock membership(&membership_);
  {
    const absl::MutexLock lock(&mu_);
    doomed = endpoints_.extract(id);
  }
  if (doomed.empty()) return Unknown("endpoint", id);
  absl::Status status = doomed.mapped()->Detach(/*force=*/false);
  if (status.ok()) {
    transfers_.Release(std::move(doomed.mapped()));
  } else {
    const absl::MutexLock lock(&mu_);
    endpoints_.insert(std::move(doomed));
  }
  return status;
}

void ClientEndpoints::CloseAll() {
  decltype(queues_) queues;
  decltype(endpoints_) endpoints;
  const absl::MutexLock membership(&membership_);
  {
    const absl::MutexLock lock(&mu_);
    closed_ = true;
    queues.swap(queues_);
    endpoints.swap(endpoints_);
  }
  for (auto& [id, endpoint] : endpoints) {
    endpoint->Detach(/*force=*/true).IgnoreError();
    transfers_.Release(std::move(endpoint));
  }
}

void ClientEndpoints::NoteClientEnded() {
  const absl::MutexLock lock(&mu_);
  for (const auto& [id, endpoint] : endpoints_) endpoint->NoteClientEnded();
}

void ClientEndpoints::EndRevokedOperations() {
  std::vector<std::shared_ptr<Endpoint>> borrowed;
  {
    const absl::MutexLock lock(&mu_);
    for (const auto& [id, endpoint] : endpoints_) borrowed.push_back(endpoint->shared_from_this());
  }
  const absl::Time deadline = absl::Now() + kRevocationTimeout;
  for (const auto& endpoint : borrowed) endpoint->EndRevokedOperations(deadline);
  // One that is being closed was not listed.
  if (LockBefore(membership_, deadline)) membership_.Unlock();
}

}  // namespace rdmareg
