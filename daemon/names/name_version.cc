#include "daemon/names/name_version.h"

#include <endian.h>
#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <utility>

#include "absl/time/clock.h"
#include "base/mapping.h"
#include "daemon/support/error.h"
#include "proto/name_rules.h"

namespace rdmareg {

VersionId NewVersionId() {
  static std::atomic<VersionId> last = 0;
  const auto now = static_cast<VersionId>(absl::ToUnixMicros(absl::Now()));
  VersionId previous = last;
  while (!last.compare_exchange_weak(previous, std::max(now, previous + 1))) continue;
  return std::max(now, previous + 1);
}

absl::Duration AgeOf(VersionId version) {
  return std::max(absl::Now() - absl::FromUnixMicros(static_cast<int64_t>(version)), {});
}

struct NameVersion::StampPage {
  struct Words {
    std::atomic<uint64_t> epoch;
    std::atomic<uint64_t> version;
  };

  ~StampPage() {
    if (lease) lease->Drop().IgnoreError();
  }
  void Write(uint64_t epoch, VersionId version) const {
    mapping.As<Words>()->epoch = htole64(epoch);
    mapping.As<Words>()->version = htole64(version);
  }

  Charge charge;
  Mapping mapping;
  std::shared_ptr<Lease> lease;
};

NameVersion::NameVersion(std::shared_ptr<RegionCache> regions, NameTerms terms, Domains domains,
                         std::function<void(const std::string&)> on_revoked)
    : regions_(std::move(regions)),
      terms_(std::move(terms)),
      on_revoked_(std::move(on_revoked)),
      domains_(std::move(domains)) {}

NameVersion::~NameVersion() = default;

NameVersion::Domains NameVersion::domains() const {
  absl::MutexLock lock(&mu_);
  Domains alive = domains_;
  std::erase_if(alive, [](const auto& domain) { return !domain->device().CheckAlive().ok(); });
  return alive.empty() ? domains_ : alive;
}

std::vector<const NamePart*> NameVersion::parts() const {
  std::vector<const NamePart*> all;
  absl::MutexLock lock(&mu_);
  all.reserve(parts_.size());
  for (const auto& part : parts_) all.push_back(part.get());
  return all;
}

NameInfo NameVersion::Describe() const {
  NameInfo info{.terms = terms_};
  for (const NamePart* part : parts()) info.parts.push_back(part->terms());
  for (const auto& domain : domains()) info.devices.push_back(domain->device().name());
  return info;
}

absl::StatusOr<uint32_t> NameVersion::Add(std::unique_ptr<NamePart> part) {
  RETURN_IF_ERROR(part->Register(*regions_, terms_.access, terms_.relaxed, domains(), AsOwner()));
  absl::MutexLock lock(&mu_);
  if (sealed_) {
    return Error(Reason::kInvalid, "%s has been committed; add parts before that", terms_.name);
  }
  if (parts_.size() == proto::kMaxNameParts) {
    return Error(Reason::kInvalid, "%s has %d parts, which is the limit; use fewer, larger ones",
                 terms_.name, parts_.size());
  }
  parts_.push_back(std::move(part));
  return parts_.size() - 1;
}

void NameVersion::Seal() {
  absl::MutexLock lock(&mu_);
  sealed_ = true;
}

absl::StatusOr<const Lease*> NameVersion::Stamp(uint64_t epoch) {
  {
    absl::MutexLock lock(&mu_);
    if (stamp_) return stamp_->lease.get();
  }
  // Declared before the lock: another call may have been first.
  ASSIGN_OR_RETURN(std::unique_ptr<StampPage> made, MakeStamp(epoch));
  absl::MutexLock lock(&mu_);
  if (!stamp_) stamp_ = std::move(made);
  if (stamp_invalid_) stamp_->Write(0, 0);
  return stamp_->lease.get();
}

absl::StatusOr<std::unique_ptr<NameVersion::StampPage>> NameVersion::MakeStamp(uint64_t epoch) {
  auto stamp = std::make_unique<StampPage>();
  ASSIGN_OR_RETURN(stamp->charge, tenant().quota().Reserve(Resource::kMappings));
  const UniqueFd fd(memfd_create("rdmareg-stamp", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (fd && fallocate(fd.get(), 0, 0, static_cast<off_t>(PageSize())) == 0 &&
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0) {
    stamp->mapping = Mapping::Map(fd.get(), 0, PageSize(), PROT_READ | PROT_WRITE);
  }
  if (!stamp->mapping) {
    const int error = errno;
    return SystemError(Reason::kInternal, error, "the daemon cannot make a page for the stamp");
  }
  stamp->Write(epoch, terms_.version);
  ASSIGN_OR_RETURN(const Source source, Examine(fd.get()));
  ASSIGN_OR_RETURN(
      stamp->lease,
      regions_->Acquire(source, {.length = sizeof(StampPage::Words), .access = kRemoteRead},
                        domains(), AsOwner()));
  return stamp;
}

void NameVersion::InvalidateStamp() {
  absl::MutexLock lock(&mu_);
  stamp_invalid_ = true;
  if (stamp_) stamp_->Write(0, 0);
}

void NameVersion::RevokeParts(const std::string& why) {
  std::vector<RegionId> ids;
  for (const NamePart* part : parts()) {
    for (const auto& region : part->lease().regions()) ids.push_back(region->id());
  }
  // Nobody awaits the result, and a region that will not go is logged.
  regions_->Revoke(ids, why, absl::Now()).IgnoreError();
}

void NameVersion::NoteRevoked(const Lease& /*lease*/, const Revocation& cause) {
  absl::MutexLock lock(&mu_);
  why_revoked_ = cause.why;
}

// A domain keeps its NIC open, which holds up the removal.
void NameVersion::NotePlacementLost(const Lease& /*lease*/, const Region& region,
                                    const Revocation& /*cause*/) {
  Domains before;  // It may be a domain's last owner, so it outlives the lock.
  absl::MutexLock lock(&mu_);
  before = domains_;
  if (before.size() == 1) return;
  std::erase_if(domains_, [&](const auto& domain) { return region.IsOn(domain->device()); });
}

// A name has no operations, but this is where a revocation lets its holders block.
void NameVersion::EndRevokedOperations() {
  absl::ReleasableMutexLock lock(&mu_);
  const std::string why = why_revoked_;
  lock.Release();
  on_revoked_(why);
}

}  // namespace rdmareg
