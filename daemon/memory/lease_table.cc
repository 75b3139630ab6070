#include "daemon/memory/lease_table.h"

#include <utility>

#include "daemon/support/error.h"

namespace rdmareg {

absl::Status LeaseTable::Add(const std::shared_ptr<Lease>& lease) {
  absl::MutexLock lock(&mu_);
  if (closed_) return Error(Reason::kUnavailable, "the client has disconnected; connect again");
  if (lease->revoked()) return Error(Reason::kRevoked, "the region was revoked as it was granted");
  leases_.emplace(lease->id(), lease);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Lease>> LeaseTable::Find(LeaseId id) const {
  absl::MutexLock lock(&mu_);
  if (const auto entry = leases_.find(id); entry != leases_.end()) return entry->second;
  return Error(Reason::kNotFound,
               "this client has no lease %d; use one that it was granted and has not released", id);
}

bool LeaseTable::Contains(LeaseId id) const {
  absl::MutexLock lock(&mu_);
  return leases_.contains(id);
}

absl::Status LeaseTable::Release(LeaseId id, bool defer) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Lease> lease, Find(id));
  absl::Status released = lease->Release(defer);
  if (ReasonOf(released) != Reason::kBusy) Forget(id);
  return released;
}

void LeaseTable::Forget(LeaseId id) {
  decltype(leases_)::node_type forgotten;
  absl::MutexLock lock(&mu_);
  forgotten = leases_.extract(id);
}

std::vector<std::shared_ptr<Lease>> LeaseTable::Close() {
  std::vector<std::shared_ptr<Lease>> all;
  absl::MutexLock lock(&mu_);
  closed_ = true;
  for (auto& [id, lease] : std::exchange(leases_, {})) all.push_back(std::move(lease));
  return all;
}

}  // namespace rdmareg
