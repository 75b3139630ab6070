// RegionCache::Revoke and its steps.
#include <algorithm>
#include <set>

#include "daemon/memory/region_cache.h"
#include "daemon/support/error.h"

namespace rdmareg {

absl::Status RegionCache::Revoke(std::span<const RegionId> ids, const std::string& why,
                                 absl::Time deadline) {
  const std::vector<std::shared_ptr<Lease>> leases = Condemn(ids);

  std::set<std::shared_ptr<LeaseHolder>> holders;
  for (const auto& lease : leases) {
    const bool news = lease->MarkRevoked();
    std::shared_ptr<LeaseHolder> holder = lease->owner().holder.lock();
    if (!holder) continue;
    if (news) holder->NoteRevoked(*lease, why);
    holders.insert(std::move(holder));
  }
  for (const auto& holder : holders) holder->EndRevokedOperations();

  for (const RegionId id : ids) RetryIfStuck(id);
  // Another thread may be the one that deregisters, so the result is read from the regions.
  for (const auto& lease : leases) lease->Drop().IgnoreError();
  absl::Status result;
  for (const RegionId id : ids) result.Update(AwaitEnd(id, deadline));
  return result;
}

std::vector<std::shared_ptr<Lease>> RegionCache::Condemn(std::span<const RegionId> ids) {
  std::vector<std::shared_ptr<const Region>> condemned;
  {
    absl::MutexLock lock(&mu_);
    for (const RegionId id : ids) {
      const auto entry = entries_.find(id);
      if (entry == entries_.end()) continue;
      entry->second.revoked = true;
      shareable_.Remove(*entry->second.region);
      condemned.push_back(entry->second.region);
    }
    settled_.SignalAll();
  }

  for (const auto& region : condemned) {
    ++tenant_->stats().revocations;
    if (!tenant_->audit().Admit(AuditLog::Event::kRevocation)) continue;
    tenant_->audit().Write(AuditLog::Event::kRevocation,
                           {{"region", std::to_string(region->id())},
                            {"device", region->device_name()},
                            {"bytes", std::to_string(region->spec().length)}});
  }

  // No lease can join a revoked region, so this finds them all.
  std::sort(condemned.begin(), condemned.end());
  std::vector<std::shared_ptr<Lease>> leases = ListLeases();
  std::erase_if(leases, [&](const std::shared_ptr<Lease>& lease) {
    return std::none_of(lease->regions().begin(), lease->regions().end(), [&](const auto& region) {
      return std::binary_search(condemned.begin(), condemned.end(), region);
    });
  });
  return leases;
}

void RegionCache::RetryIfStuck(RegionId id) {
  std::shared_ptr<Region> region;
  {
    absl::MutexLock lock(&mu_);
    const auto entry = entries_.find(id);
    if (entry == entries_.end() || entry->second.state != RegionState::kStuck) return;
    entry->second.state = RegionState::kDeregistering;
    region = entry->second.region;
  }
  Retire(*region).IgnoreError();
}

absl::Status RegionCache::AwaitEnd(RegionId id, absl::Time deadline) {
  absl::MutexLock lock(&mu_);
  for (bool late = false;; late = settled_.WaitWithDeadline(&mu_, deadline)) {
    const auto entry = entries_.find(id);
    if (entry == entries_.end()) return absl::OkStatus();
    const std::string& device = entry->second.region->device_name();
    if (entry->second.state == RegionState::kStuck) {
      return Error(Reason::kDevice,
                   "%s refused to deregister region %d and may still reach it; revoke it again, or "
                   "reset the device",
                   device, id);
    }
    if (late) {
      return Error(Reason::kTimeout,
                   "a call into the driver of %s for region %d has not returned; the region ends "
                   "when it does",
                   device, id);
    }
  }
}

}  // namespace rdmareg
