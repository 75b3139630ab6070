#include "daemon/memory/region_cache.h"

#include <algorithm>
#include <future>
#include <set>
#include <utility>

#include "absl/time/clock.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

constexpr absl::Duration kSharedMissLimit = absl::Seconds(20);
constexpr absl::Duration kWorthAThread = absl::Milliseconds(1);

// A hash table never shrinks by itself, and a tenant outlives its clients.
void ShrinkIfSparse(auto& table) {
  if (table.capacity() > 1024 && table.size() < table.capacity() / 64) table.rehash(0);
}

// Checks a request against the descriptor that came with it, before the cache can answer: a
// read-only descriptor must not find a writable region. Fills in what the request implies.
absl::Status ResolveRequest(const Source& source, LeaseRequest& request) {
  if ((request.access & ~kAllAccess) != 0) {
    return Error(Reason::kInvalid, "access %#x has unknown bits; use only those in %#x",
                 request.access, kAllAccess);
  }
  RETURN_IF_ERROR(CheckRange(source, request.offset, request.length));

  const bool peers_modify = (request.access & kRemoteModify) != 0;
  request.access = WithImplied(request.access);
  if ((request.access & kLocalWrite) != 0 && !source.writable) {
    return Error(Reason::kDenied,
                 "the descriptor is read-only or sealed against writing; ask for read access "
                 "only, or send a writable descriptor");
  }
  if (request.sharing == Sharing::kDefault) {
    request.sharing = peers_modify ? Sharing::kExact : Sharing::kAny;
  }
  return absl::OkStatus();
}

absl::Status RevokedMeanwhile() {
  return Error(Reason::kRevoked, "the region was revoked before the lease could be granted");
}

}  // namespace

const char* NameOf(RegionState state) {
  constexpr const char* kNames[] = {"registering", "live", "deregistering", "stuck"};
  return kNames[static_cast<int>(state)];
}

RegionCache::RegionCache(std::shared_ptr<Tenant> tenant)
    : tenant_(std::move(tenant)), buffers_(tenant_->quota()) {}

absl::StatusOr<std::shared_ptr<Lease>> RegionCache::Acquire(
    const Source& source, LeaseRequest request, std::span<const std::shared_ptr<Domain>> domains,
    LeaseOwner owner) {
  RETURN_IF_ERROR(ResolveRequest(source, request));
  ASSIGN_OR_RETURN(Charge charge, tenant_->quota().Reserve(Resource::kLeases));

  if (domains.size() > 1) ExpectSeveralDevices();
  ASSIGN_OR_RETURN(Lease::Regions regions, HoldAll(source, request, domains));
  const LeaseTerms terms{request.offset, request.length, request.access,
                         request.sharing != Sharing::kAny};
  return Attach(std::move(charge), std::move(regions), terms, std::move(owner));
}

absl::StatusOr<std::shared_ptr<Lease>> RegionCache::Share(const Lease& original, Access access,
                                                          LeaseOwner owner) {
  ASSIGN_OR_RETURN(Charge charge, tenant_->quota().Reserve(Resource::kLeases));
  Lease::Regions regions;
  {
    absl::MutexLock lock(&mu_);
    if (!leases_.contains(&original)) return RevokedMeanwhile();
    // The original may be about to hear of a NIC's loss.
    for (const auto& region : original.regions()) {
      if (!entries_.at(region->id()).lost) regions.push_back(region);
    }
    if (regions.empty()) return RevokedMeanwhile();
    for (const auto& region : regions) ++entries_.at(region->id()).holds;
  }
  LeaseTerms terms = original.terms();
  terms.access &= access;
  return Attach(std::move(charge), std::move(regions), terms, std::move(owner));
}

absl::StatusOr<Lease::Regions> RegionCache::HoldAll(
    const Source& source, const LeaseRequest& request,
    std::span<const std::shared_ptr<Domain>> domains) {
  const auto hold = [&](const std::shared_ptr<Domain>& domain) {
    const RegionClass group{domain.get(), source.id, request.access, request.relaxed};
    return Hold(source, {group, request.offset, request.length}, request.sharing, domain);
  };
  // The first goes alone. It brings in the pages, and shows whether the rest are worth threads.
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(std::shared_ptr<const Region> first, hold(domains.front()));
  // With both policies, a call for which no thread can be started runs on this one.
  const std::launch policy = absl::Now() - start < kWorthAThread || Quota::Waiver::InForce()
                                 ? std::launch::deferred
                                 : std::launch::async | std::launch::deferred;
  std::vector<std::future<absl::StatusOr<std::shared_ptr<const Region>>>> others;
  for (const auto& domain : domains.subspan(1)) others.push_back(std::async(policy, hold, domain));

  Lease::Regions regions = {std::move(first)};
  absl::Status result;
  for (auto& other : others) {
    auto region = other.get();
    result.Update(region.status());
    if (region.ok()) regions.push_back(*std::move(region));
  }
  if (result.ok()) return regions;
  ReleaseHolds(regions).IgnoreError();
  return result;
}

absl::StatusOr<std::shared_ptr<const Region>> RegionCache::Hold(
    const Source& source, const RegionSpec& spec, Sharing sharing,
    const std::shared_ptr<Domain>& domain) {
  std::shared_ptr<Region> region;
  Quota* keys = nullptr;
  {
    absl::MutexLock lock(&mu_);
    ASSIGN_OR_RETURN(Entry* const hit, AwaitHit(spec, sharing));
    if (hit != nullptr) {
      ++tenant_->stats().cache_hits;
      ++hit->holds;
      return hit->region;
    }
    // Entered before it is registered, so that concurrent misses wait for this one.
    region = std::make_shared<Region>(spec, source.kind, domain);
    entries_[region->id()].region = region;
    if (sharing != Sharing::kExclusive) shareable_.Add(*region);
    keys = &KeyQuota(domain->device());
  }

  ++tenant_->stats().cache_misses;
  if (absl::Status made = region->Register(source, buffers_, *keys); !made.ok()) {
    ReleaseHolds({region}).IgnoreError();
    return made;
  }
  tenant_->stats().CountRegistration(absl::ToInt64Microseconds(absl::Now() - region->since()));

  absl::MutexLock lock(&mu_);
  entries_.at(region->id()).state = RegionState::kLive;
  state_changed_.SignalAll();
  return region;
}

absl::StatusOr<RegionCache::Entry*> RegionCache::AwaitHit(const RegionSpec& spec, Sharing sharing) {
  if (sharing == Sharing::kExclusive) return nullptr;
  while (const RegionId id = sharing == Sharing::kExact ? shareable_.FindEqual(spec)
                                                        : shareable_.FindContaining(spec)) {
    Entry& entry = entries_.at(id);
    if (entry.state == RegionState::kLive) return &entry;
    // Or retries of one hung registration would take all of the tenant's workers.
    const absl::Time deadline = entry.region->since() + kSharedMissLimit;
    if (absl::Now() >= deadline) {
      return Error(Reason::kBusy,
                   "%s is still registering this range as region %d; try again later",
                   entry.region->device_name(), id);
    }
    state_changed_.WaitWithDeadline(&mu_, deadline);
  }
  return nullptr;
}

// Whatever its own limit, a tenant leaves half of each NIC's keys to the others.
Quota& RegionCache::KeyQuota(const Device& device) {
  std::shared_ptr<Quota>& quota = key_quotas_[device.name()];
  if (!quota) {
    Limits limits;
    limits[Resource::kRegions] = std::max(device.caps().max_regions / 2, 1U);
    quota = std::make_shared<Quota>(
        absl::StrFormat("on %s, where it may take half of the keys, tenant %s", device.name(),
                        tenant_->name()),
        limits, tenant_->quota().shared_from_this());
  }
  return *quota;
}

absl::Status RegionCache::ReleaseHolds(const Lease::Regions& regions) {
  absl::Status result;
  for (const auto& held : regions) {
    std::shared_ptr<Region> unused;
    {
      absl::MutexLock lock(&mu_);
      Entry& entry = entries_.at(held->id());
      if (--entry.holds > 0) continue;
      entry.state = RegionState::kDeregistering;
      shareable_.Remove(*held);
      unused = entry.region;
    }
    result.Update(Deregister(*unused));
  }
  return result;
}

absl::Status RegionCache::Deregister(Region& region) {
  const absl::Status ended = region.Deregister();
  if (!ended.ok()) {
    Log(Severity::kError, "%s may still reach region %d of tenant %s: %s", region.device_name(),
        region.id(), tenant_->name(), ended.message());
  }
  absl::MutexLock lock(&mu_);
  state_changed_.SignalAll();
  if (ended.ok()) {
    entries_.erase(region.id());
    ShrinkIfSparse(entries_);
    return ended;
  }
  entries_.at(region.id()).state = RegionState::kStuck;
  return Error(Reason::kDevice,
               "%s; region %d stays registered and charged until the operator revokes it",
               ended.message(), region.id());
}

absl::StatusOr<std::shared_ptr<Lease>> RegionCache::Attach(Charge charge, Lease::Regions regions,
                                                           const LeaseTerms& terms,
                                                           LeaseOwner owner) {
  // Declared before the lock: if it is refused, its destructor gives up the holds.
  auto lease = std::make_shared<Lease>(shared_from_this(), std::move(charge), std::move(regions),
                                       terms, std::move(owner));
  absl::MutexLock lock(&mu_);
  for (const auto& region : lease->regions()) {
    const Entry& entry = entries_.at(region->id());
    if (entry.lost) {
      return Error(Reason::kDevice, "%s was lost before the lease could be granted; try again",
                   region->device_name());
    }
    if (entry.revoked) return RevokedMeanwhile();
  }
  leases_.insert(lease.get());
  return lease;
}

absl::Status RegionCache::Detach(Lease& lease) {
  {
    absl::MutexLock lock(&mu_);
    leases_.erase(&lease);
    ShrinkIfSparse(leases_);
  }
  return ReleaseHolds(lease.TakeHolds(/*all=*/true));
}

std::vector<RegionCache::Listing> RegionCache::ListRegions() const {
  std::vector<Listing> all;
  absl::MutexLock lock(&mu_);
  all.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) all.push_back({entry.region, entry.state});
  return all;
}

std::vector<std::shared_ptr<Lease>> RegionCache::ListLeases() const {
  std::vector<std::shared_ptr<Lease>> all;
  absl::MutexLock lock(&mu_);
  all.reserve(leases_.size());
  for (Lease* const lease : leases_) {
    if (auto alive = lease->weak_from_this().lock()) all.push_back(std::move(alive));
  }
  return all;
}

size_t RegionCache::region_count() const {
  absl::MutexLock lock(&mu_);
  return entries_.size();
}

size_t RegionCache::lease_count() const {
  absl::MutexLock lock(&mu_);
  return leases_.size();
}

absl::Status RegionCache::Revoke(std::span<const RegionId> ids, const std::string& why,
                                 absl::Time deadline) {
  EndLeases(BeginRevocation(ids, /*lost=*/false), ids, {why});
  // Another thread may be the one that deregisters, so the result is read from the regions.
  absl::Status result;
  for (const RegionId id : ids) result.Update(AwaitEnd(id, deadline));
  return result;
}

// Nobody awaits a result, and a region that will not go is logged.
void RegionCache::LoseDevice(const Device& device, const std::string& why) {
  std::vector<RegionId> ids;
  for (const Listing& listing : ListRegions()) {
    if (listing.region->IsOn(device)) ids.push_back(listing.region->id());
  }
  const Revocation cause{why, device.name()};
  std::vector<std::shared_ptr<Lease>> doomed;
  Lease::Regions lost;
  for (const std::shared_ptr<Lease>& lease : BeginRevocation(ids, /*lost=*/true)) {
    const std::shared_ptr<LeaseHolder> holder = lease->owner().holder.lock();
    for (const auto& region : lease->regions()) {
      if (!region->IsOn(device)) continue;
      if (holder && holder->SurvivesDeviceLoss() && lease->Lose(*region)) {
        holder->NotePlacementLost(*lease, *region, cause);
      } else {
        doomed.push_back(lease);
      }
    }
    for (auto& region : lease->TakeHolds(/*all=*/false)) lost.push_back(std::move(region));
  }
  EndLeases(doomed, ids, cause);
  ReleaseHolds(lost).IgnoreError();
}

void RegionCache::EndLeases(std::span<const std::shared_ptr<Lease>> leases,
                            std::span<const RegionId> ids, const Revocation& cause) {
  std::set<std::shared_ptr<LeaseHolder>> holders;
  for (const auto& lease : leases) {
    const bool news = lease->MarkRevoked();
    std::shared_ptr<LeaseHolder> holder = lease->owner().holder.lock();
    if (!holder) continue;
    if (news) holder->NoteRevoked(*lease, cause);
    holders.insert(std::move(holder));
  }
  for (const auto& holder : holders) holder->EndRevokedOperations();

  for (const RegionId id : ids) RetryIfStuck(id);
  for (const auto& lease : leases) lease->Drop().IgnoreError();
}

std::vector<std::shared_ptr<Lease>> RegionCache::BeginRevocation(std::span<const RegionId> ids,
                                                                 bool lost) {
  std::vector<std::shared_ptr<const Region>> revoked;
  {
    absl::MutexLock lock(&mu_);
    for (const RegionId id : ids) {
      const auto entry = entries_.find(id);
      if (entry == entries_.end()) continue;
      if (!std::exchange(entry->second.revoked, true)) entry->second.lost = lost;
      shareable_.Remove(*entry->second.region);
      revoked.push_back(entry->second.region);
    }
    state_changed_.SignalAll();
  }

  for (const auto& region : revoked) {
    ++tenant_->stats().revocations;
    if (!tenant_->audit().Admit(AuditLog::Event::kRevocation)) continue;
    tenant_->audit().Write(AuditLog::Event::kRevocation,
                           {{"region", std::to_string(region->id())},
                            {"device", region->device_name()},
                            {"bytes", std::to_string(region->spec().length)}});
  }

  // No lease can join a revoked region, so this finds them all.
  std::sort(revoked.begin(), revoked.end());
  std::vector<std::shared_ptr<Lease>> leases = ListLeases();
  std::erase_if(leases, [&](const std::shared_ptr<Lease>& lease) {
    return std::ranges::none_of(lease->regions(), [&](const auto& region) {
      return std::binary_search(revoked.begin(), revoked.end(), region);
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
  Deregister(*region).IgnoreError();
}

absl::Status RegionCache::AwaitEnd(RegionId id, absl::Time deadline) {
  absl::MutexLock lock(&mu_);
  for (bool late = false;; late = state_changed_.WaitWithDeadline(&mu_, deadline)) {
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
