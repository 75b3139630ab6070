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
namespace {

NameCondition ConditionOf(const Contents& contents, uint64_t updater) {
  if (contents.update == 0) return NameCondition::kWhole;
  return updater != 0 ? NameCondition::kUpdating : NameCondition::kIncomplete;
}

}  // namespace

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
    std::atomic<uint64_t> revision;
  };

  ~StampPage() {
    if (lease) lease->Drop().IgnoreError();
  }
  // 0 zeroes all of it.
  void Show(uint64_t revision) {
    mapping.As<Words>()->epoch = htole64(revision != 0 ? epoch : 0);
    mapping.As<Words>()->revision = htole64(revision);
    highest_shown = std::max(highest_shown, revision);
  }

  uint64_t epoch = 0;
  uint64_t highest_shown = 0;
  Charge charge;
  Mapping mapping;
  std::shared_ptr<Lease> lease;
};

NameVersion::NameVersion(std::shared_ptr<RegionCache> regions, NameTerms terms, Domains domains,
                         std::function<void(const std::string&)> on_revoked)
    : regions_(std::move(regions)),
      terms_(std::move(terms)),
      on_revoked_(std::move(on_revoked)),
      domains_(std::move(domains)),
      contents_{.revision = terms_.revision != 0 ? terms_.revision : terms_.version,
                .metadata = terms_.metadata} {}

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
  absl::MutexLock lock(&mu_);
  info.contents = contents_;
  info.condition = ConditionOf(contents_, updater_);
  return info;
}

uint64_t NameVersion::revision() const {
  absl::MutexLock lock(&mu_);
  return contents_.revision;
}

NameCondition NameVersion::condition() const {
  absl::MutexLock lock(&mu_);
  return ConditionOf(contents_, updater_);
}

absl::Status NameVersion::Incomplete() const {
  return MakeError(Reason::kStale, proto::IncompleteName(terms_.name));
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

const StateFile* NameVersion::state_file() const {
  absl::MutexLock lock(&mu_);
  return state_file_ ? &*state_file_ : nullptr;
}

absl::StatusOr<const StateFile*> NameVersion::MakeStateFile(
    absl::FunctionRef<absl::Status(int fd)> store) {
  absl::MutexLock writing(&writing_);
  if (const StateFile* const file = state_file()) return file;
  ASSIGN_OR_RETURN(StateFile made, StateFile::Create(tenant(), Describe().contents));
  RETURN_IF_ERROR(store(made.fd()));
  absl::MutexLock lock(&mu_);
  return &state_file_.emplace(std::move(made));
}

absl::Status NameVersion::RestoreStateFile(StateFile file) {
  ASSIGN_OR_RETURN(Contents contents, file.Read());
  absl::MutexLock lock(&mu_);
  contents_ = std::move(contents);
  state_file_.emplace(std::move(file));
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> NameVersion::BeginUpdate(uint64_t client, bool rewrite) {
  absl::MutexLock writing(&writing_);
  const StateFile* const file = state_file();
  if (file == nullptr) return Error(Reason::kInvalid, "take the write lock of %s", terms_.name);
  Contents next;
  {
    absl::MutexLock lock(&mu_);
    // A dead writer's lock is free at once, while its reads may still be landing in the memory.
    if (updater_ != 0 && updater_ != client) {
      return Error(Reason::kBusy, "client %d is still updating %s; try again", updater_,
                   terms_.name);
    }
    next = contents_;
  }
  if (next.update != 0 && !rewrite) return Incomplete();
  whole_before_update_ = std::exchange(next.update, NewVersionId()) == 0;
  RETURN_IF_ERROR(file->Write(next));

  absl::MutexLock lock(&mu_);
  contents_ = std::move(next);
  updater_ = client;
  RefreshStamp();
  return contents_.update;
}

absl::StatusOr<uint64_t> NameVersion::EndUpdate(const UpdateEnd& end) {
  absl::MutexLock writing(&writing_);
  Contents next = Describe().contents;
  if (next.update == 0 || next.update != end.update) {
    return Error(Reason::kStale, "that update of %s has ended; begin another", terms_.name);
  }
  const bool finished = end.outcome == UpdateOutcome::kFinished;
  if (finished) {
    const uint64_t successor = next.revision % proto::kMaxRevision + 1;
    next.revision = end.revision != 0 ? end.revision : std::max(end.update, successor);
    next.metadata = end.metadata.value_or(next.metadata);
  }
  if (finished || (end.outcome == UpdateOutcome::kUnchanged && whole_before_update_)) {
    next.update = 0;
    RETURN_IF_ERROR(state_file()->Write(next));
  }

  std::unique_ptr<StampPage> doomed;  // Destroyed after the lock.
  absl::MutexLock lock(&mu_);
  // A copy can go back to a revision that it has had. A peer that saw it in the stamp before and
  // after would not notice the updates in between, so no stamp shows a revision twice.
  if (finished && stamp_ && next.revision <= stamp_->highest_shown) {
    doomed = std::exchange(spent_stamp_, std::move(stamp_));
  }
  contents_ = std::move(next);
  updater_ = 0;
  RefreshStamp();
  return contents_.revision;
}

bool NameVersion::ForgetUpdater(uint64_t client) {
  absl::MutexLock lock(&mu_);
  if (updater_ != client) return false;
  updater_ = 0;
  return true;
}

absl::StatusOr<std::shared_ptr<const Lease>> NameVersion::Stamp(uint64_t epoch) {
  {
    absl::MutexLock lock(&mu_);
    if (stamp_) return stamp_->lease;
  }
  // Declared before the lock: another call may have been first.
  ASSIGN_OR_RETURN(std::unique_ptr<StampPage> made, MakeStamp(epoch));
  absl::MutexLock lock(&mu_);
  if (!stamp_) stamp_ = std::move(made);
  RefreshStamp();
  return stamp_->lease;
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
  stamp->epoch = epoch;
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
  RefreshStamp();
}

void NameVersion::RefreshStamp() {
  if (stamp_) stamp_->Show(stamp_invalid_ || contents_.update != 0 ? 0 : contents_.revision);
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
