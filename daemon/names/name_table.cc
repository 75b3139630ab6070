#include "daemon/names/name_table.h"

#include <algorithm>
#include <utility>

#include "daemon/support/error.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

constexpr size_t kEndReasonsKept = 256;
constexpr std::chrono::seconds kLookPeriod{1};

}  // namespace

// What a change leaves to be done outside the lock, in order. Declare it before the lock.
class NameTable::RunAfterUnlock {
 public:
  ~RunAfterUnlock() {
    for (absl::AnyInvocable<void()>& step : steps_) std::exchange(step, nullptr)();
  }

  void Run(absl::AnyInvocable<void()> step) { steps_.push_back(std::move(step)); }
  template <typename T>
  void Destroy(T object) {
    Run([doomed = std::move(object)] {});
  }

 private:
  std::vector<absl::AnyInvocable<void()>> steps_;
};

NameHold::~NameHold() { table_->ReleaseHold(version_->terms().version, creator_); }

absl::StatusOr<NameTable::Hold> NameTable::Begin(NameTerms terms, NameVersion::Domains domains,
                                                 uint64_t writer, bool replace) {
  const VersionId id = terms.version;
  const auto version =
      std::make_shared<NameVersion>(regions_, std::move(terms), std::move(domains),
                                    [table = weak_from_this(), id](const std::string& why) {
                                      if (const auto alive = table.lock())
                                        alive->OnRevoked(id, why);
                                    });
  const std::string& name = version->terms().name;

  absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(CheckFreeLocked(name, replace));
  if (!names_.contains(name)) {
    ASSIGN_OR_RETURN(Charge charge, tenant().quota().Reserve(Resource::kNames));
    names_[name].charge = std::move(charge);
  }
  names_.at(name).draft = id;
  versions_[id] = {.version = version, .writer = writer, .holds = 1};
  return std::make_shared<NameHold>(shared_from_this(), version, /*creator=*/true);
}

absl::Status NameTable::Commit(const std::string& name, VersionId id, uint64_t writer) {
  ASSIGN_OR_RETURN(const Hold hold, Find(name, id, writer));
  {
    absl::MutexLock lock(&mu_);
    ASSIGN_OR_RETURN(Entry* const draft, Draft(name, id, writer));
    if (draft->version->parts().empty() || std::exchange(draft->committing, true)) {
      return Error(Reason::kBusy, "another call is making or committing %s; wait for it", name);
    }
  }
  hold->version().Seal();
  // Before the old version leaves the store, so that a crash finds at least one of them there.
  const bool stored = !hold->version().terms().ipc && store_.Store(hold->version());

  RunAfterUnlock after_unlock;
  absl::MutexLock lock(&mu_);
  const absl::StatusOr<Entry*> draft = Draft(name, id, writer);
  if (!draft.ok()) {
    if (stored && !closed_) after_unlock.Run([this, id] { store_.Unstore(id); });
    return draft.status();
  }
  (*draft)->committed = true;
  (*draft)->stored = stored;
  RecordEnd(name, absl::OkStatus());
  Name& slot = names_.at(name);
  const VersionId replaced = std::exchange(slot.current, std::exchange(slot.draft, 0));
  if (replaced != 0) Unpublish(replaced, after_unlock);
  Announce(name, after_unlock);
  return absl::OkStatus();
}

absl::StatusOr<const StateFile*> NameTable::MakeStateFile(const Hold& hold) {
  NameVersion& version = hold->version();
  if (!Describe(version).committed) {
    return Error(Reason::kInvalid, "%s is a draft, which nobody else sees; commit it first",
                 version.terms().name);
  }
  return version.MakeStateFile(
      [&](int fd) { return store_.StoreStateFile(version.terms().version, fd); });
}

absl::StatusOr<uint64_t> NameTable::BeginUpdate(const Hold& hold, uint64_t client, bool rewrite) {
  const NameTerms& terms = hold->version().terms();
  {
    absl::MutexLock lock(&mu_);
    if (Retired(versions_.at(terms.version))) {
      return Error(Reason::kStale, "%s has been replaced or removed; open it anew", terms.name);
    }
  }
  return hold->version().BeginUpdate(client, rewrite);
}

absl::StatusOr<uint64_t> NameTable::EndUpdate(const Hold& hold, const UpdateEnd& end) {
  ASSIGN_OR_RETURN(const uint64_t revision, hold->version().EndUpdate(end));
  const NameTerms& terms = hold->version().terms();
  RunAfterUnlock after_unlock;
  absl::MutexLock lock(&mu_);
  if (!Retired(versions_.at(terms.version))) Announce(terms.name, after_unlock);
  return revision;
}

void NameTable::Forget(uint64_t client) {
  watchers_.RemoveAll(client);
  RunAfterUnlock after_unlock;
  absl::MutexLock lock(&mu_);
  for (const auto& [id, entry] : versions_) {
    if (entry.version->ForgetUpdater(client)) Announce(entry.version->terms().name, after_unlock);
  }
}

void NameTable::ReleaseHold(VersionId id, bool creator) {
  RunAfterUnlock after_unlock;
  absl::MutexLock lock(&mu_);
  Entry& entry = versions_.at(id);
  const NameTerms& terms = entry.version->terms();
  const bool orphaned = creator && terms.ipc;
  if (orphaned && entry.holds > 1) {
    // Its owner may now free the memory, or put something else there.
    after_unlock.Run([version = entry.version] {
      version->RevokeParts(absl::StrFormat("the owner of %s has let go", version->terms().name));
    });
  }
  if (orphaned || (entry.holds == 1 && !entry.committed))
    Retire(id, absl::OkStatus(), after_unlock);
  if (--entry.holds > 0) return;
  if (Retired(entry)) return after_unlock.Destroy(versions_.extract(id));

  entry.expiry = ExpiryFrom(NameClock::now(), entry);
  entry.held_by_lock = false;
  entry.next_look = {};
  if (entry.version->state_file() != nullptr) return after_unlock.Run([this] { Tick(); });
  WakeBy(entry.expiry, after_unlock);
}

NameClock::time_point NameTable::ExpiryFrom(NameClock::time_point now, const Entry& entry) const {
  const absl::Duration ttl =
      TimeLimit(std::min(entry.version->terms().ttl, tenant().policy()->max_name_ttl));
  return ttl == absl::InfiniteDuration() ? NameClock::time_point::max()
                                         : now + absl::ToChronoNanoseconds(ttl);
}

void NameTable::OnRevoked(VersionId id, const std::string& why) {
  RunAfterUnlock after_unlock;
  absl::MutexLock lock(&mu_);
  Retire(id, MakeError(Reason::kRevoked, why), after_unlock);
}

absl::Status NameTable::Remove(const std::string& name, const absl::Status& why) {
  RunAfterUnlock after_unlock;
  absl::MutexLock lock(&mu_);
  ASSIGN_OR_RETURN(const VersionId current, Current(name));
  Retire(current, why, after_unlock);
  return absl::OkStatus();
}

size_t NameTable::RemoveIf(absl::FunctionRef<bool(const NameInfo&)> doomed,
                           const absl::Status& why) {
  std::vector<NameInfo> chosen = List();
  std::erase_if(chosen, [&](const NameInfo& info) { return !doomed(info); });
  RunAfterUnlock after_unlock;
  absl::MutexLock lock(&mu_);
  for (const NameInfo& info : chosen) Retire(info.terms.version, why, after_unlock);
  return chosen.size();
}

void NameTable::NoteLost(const std::string& name, const absl::Status& why) {
  absl::MutexLock lock(&mu_);
  RecordEnd(name, why);
}

void NameTable::Await(const std::string& name, std::optional<uint64_t> seen, uint64_t client,
                      NameClock::time_point deadline, absl::AnyInvocable<void()> resume) {
  RunAfterUnlock after_unlock;
  absl::MutexLock lock(&mu_);
  waiters_.push_back({name, seen, client, deadline, std::move(resume)});
  if (closed_ || Satisfied(waiters_.back())) {
    Resume([&](const Waiter& waiter) { return waiter.name == name; }, after_unlock);
  } else {
    WakeBy(deadline, after_unlock);
  }
}

void NameTable::EndWaits(uint64_t client) {
  RunAfterUnlock after_unlock;
  absl::MutexLock lock(&mu_);
  Resume([&](const Waiter& waiter) { return waiter.client == client; }, after_unlock);
}

void NameTable::LookForLocks(NameClock::time_point now) {
  std::vector<std::shared_ptr<NameVersion>> idle;
  {
    absl::MutexLock lock(&mu_);
    for (const auto& [id, entry] : versions_) {
      if (entry.holds == 0 && entry.next_look <= now && entry.version->state_file() != nullptr) {
        idle.push_back(entry.version);
      }
    }
  }
  for (const std::shared_ptr<NameVersion>& version : idle) {
    const bool held = version->state_file()->Held();
    absl::MutexLock lock(&mu_);
    const auto found = versions_.find(version->terms().version);
    if (found == versions_.end()) continue;
    Entry& entry = found->second;
    if (std::exchange(entry.held_by_lock, held) || held) entry.expiry = ExpiryFrom(now, entry);
    // A process that has the file can take a hold at any time, so the last look is at the expiry.
    entry.next_look = held ? now + kLookPeriod : entry.expiry;
  }
}

void NameTable::Tick() {
  const NameClock::time_point now = NameClock::now();
  LookForLocks(now);
  NameClock::time_point next = NameClock::time_point::max();
  const auto due = [&](NameClock::time_point when) {
    if (when > now) next = std::min(next, when);
    return when <= now;
  };
  std::vector<VersionId> expired;

  RunAfterUnlock after_unlock;
  absl::MutexLock lock(&mu_);
  Resume([&](const Waiter& waiter) { return due(waiter.deadline); }, after_unlock);
  for (const auto& [id, entry] : versions_) {
    if (entry.holds > 0) continue;
    if (entry.held_by_lock) {
      next = std::min(next, entry.next_look);
    } else if (due(entry.expiry)) {
      expired.push_back(id);
    }
  }
  WakeBy(next, after_unlock);
  for (const VersionId id : expired) {
    Retire(id, Error(Reason::kExpired, "it expired, with no client for all of its time limit"),
           after_unlock);
  }
}

void NameTable::Close() {
  RunAfterUnlock after_unlock;
  absl::MutexLock lock(&mu_);
  closed_ = true;
  Resume([](const Waiter&) { return true; }, after_unlock);
  std::vector<VersionId> all;
  for (auto& [id, entry] : versions_) {
    entry.stored = false;
    all.push_back(id);
  }
  for (const VersionId id : all) Retire(id, absl::OkStatus(), after_unlock);
}

void NameTable::Retire(VersionId id, const absl::Status& why, RunAfterUnlock& after_unlock) {
  const auto entry = versions_.find(id);
  if (entry == versions_.end() || Retired(entry->second)) return;
  const std::string name = entry->second.version->terms().name;
  Name& slot = names_.at(name);
  if (slot.draft == id) {
    slot.draft = 0;
  } else {
    slot.current = 0;
    after_unlock.Destroy(std::exchange(slot.endpoints, {}));
    RecordEnd(name, why);
    Announce(name, after_unlock);
  }
  if (slot.current == 0 && slot.draft == 0) names_.erase(name);
  if (!why.ok()) {
    after_unlock.Run([this, name, why] {
      Log(Severity::kInfo, "name %s of tenant %s ends: %s", name, tenant().name(), why.message());
    });
  }
  Unpublish(id, after_unlock);
}

// The rest of a retirement, once the name no longer refers to the version.
void NameTable::Unpublish(VersionId id, RunAfterUnlock& after_unlock) {
  Entry& entry = versions_.at(id);
  entry.version->InvalidateStamp();
  if (std::exchange(entry.stored, false)) after_unlock.Run([this, id] { store_.Unstore(id); });
  if (entry.holds == 0) after_unlock.Destroy(versions_.extract(id));
}

void NameTable::Announce(const std::string& name, RunAfterUnlock& after_unlock) {
  Resume(
      [&](const Waiter& waiter) {
        mu_.AssertHeld();
        return waiter.name == name && Satisfied(waiter);
      },
      after_unlock);
  after_unlock.Run([this, name] { watchers_.Announce(name); });
}

void NameTable::RecordEnd(const std::string& name, const absl::Status& why) {
  std::erase_if(end_reasons_, [&](const auto& entry) { return entry.first == name; });
  if (!why.ok()) end_reasons_.emplace_back(name, why);
  if (end_reasons_.size() > kEndReasonsKept) end_reasons_.pop_front();
}

void NameTable::Resume(absl::FunctionRef<bool(const Waiter&)> due, RunAfterUnlock& after_unlock) {
  for (Waiter& waiter : std::exchange(waiters_, {})) {
    if (due(waiter)) {
      after_unlock.Run([this, resume = std::move(waiter.resume)]() mutable {
        tenant().workers().Post(std::move(resume));
      });
    } else {
      waiters_.push_back(std::move(waiter));
    }
  }
}

void NameTable::WakeBy(NameClock::time_point when, RunAfterUnlock& after_unlock) {
  if (when == NameClock::time_point::max()) return;
  after_unlock.Run(
      [this, when] { loop_.Post([self = shared_from_this(), when] { self->SetTimer(when); }); });
}

void NameTable::SetTimer(NameClock::time_point when) {
  if (timer_ && timer_->first <= when) return;
  if (timer_) loop_.Cancel(*timer_);
  timer_ = loop_.After(when - NameClock::now(), [table = weak_from_this()] {
    if (const auto self = table.lock()) {
      self->timer_.reset();
      self->tenant().workers().PostRelease([self] { self->Tick(); });
    }
  });
}

absl::Status NameTable::CheckFree(const std::string& name, bool replace) const {
  absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(CheckFreeLocked(name, replace));
  if (names_.contains(name)) return absl::OkStatus();
  return tenant().quota().Reserve(Resource::kNames).status();
}

absl::Status NameTable::CheckFreeLocked(const std::string& name, bool replace) const {
  if (closed_) return Error(Reason::kUnavailable, "the daemon is shutting down; connect again");
  const auto slot = names_.find(name);
  if (slot == names_.end()) return absl::OkStatus();
  if (slot->second.draft != 0) {
    return Error(Reason::kExists, "client %d is writing %s; open it and wait for the commit",
                 versions_.at(slot->second.draft).writer, name);
  }
  if (replace) return absl::OkStatus();
  return Error(Reason::kExists, "the name %s is taken; open it, or ask to replace it", name);
}

absl::StatusOr<VersionId> NameTable::Current(const std::string& name) const {
  if (const auto slot = names_.find(name); slot != names_.end() && slot->second.current != 0) {
    return slot->second.current;
  }
  for (const auto& [ended, why] : end_reasons_) {
    if (ended != name) continue;
    return Error(ReasonOf(why), "the name %s is gone: %s; create it again", name, why.message());
  }
  return Error(Reason::kNotFound, "tenant %s has no name %s; create and commit it, or wait for it",
               tenant().name(), name);
}

uint64_t NameTable::WholeRevision(const std::string& name) const {
  const absl::StatusOr<VersionId> current = Current(name);
  if (!current.ok()) return 0;
  const NameVersion& version = *versions_.at(*current).version;
  return version.condition() == NameCondition::kWhole ? version.revision() : 0;
}

bool NameTable::Satisfied(const Waiter& waiter) const {
  if (!waiter.seen) return Current(waiter.name).ok();
  const uint64_t revision = WholeRevision(waiter.name);
  return revision != 0 && revision != *waiter.seen;
}

absl::StatusOr<NameTable::Entry*> NameTable::Draft(const std::string& name, VersionId version,
                                                   uint64_t writer) {
  // The caller has a hold, and another client's draft gives none.
  Entry& entry = versions_.at(version);
  if (entry.committed || entry.writer != writer) {
    return Error(Reason::kInvalid, "this version of %s has been committed; create another", name);
  }
  if (closed_) return Error(Reason::kUnavailable, "the daemon is shutting down; connect again");
  if (Retired(entry)) {
    return Error(Reason::kRevoked, "this draft of %s was removed or revoked; create another", name);
  }
  return &entry;
}

bool NameTable::Retired(const Entry& entry) const {
  const NameTerms& terms = entry.version->terms();
  const auto slot = names_.find(terms.name);
  return slot == names_.end() ||
         (slot->second.current != terms.version && slot->second.draft != terms.version);
}

absl::StatusOr<NameTable::Hold> NameTable::Find(const std::string& name, VersionId version,
                                                uint64_t client) {
  absl::MutexLock lock(&mu_);
  if (version == 0) {
    ASSIGN_OR_RETURN(version, Current(name));
  }
  const auto found = versions_.find(version);
  if (found == versions_.end() || found->second.version->terms().name != name ||
      (!found->second.committed && found->second.writer != client)) {
    return Error(Reason::kStale, "version %d of %s has ended; open or create the name anew",
                 version, name);
  }
  ++found->second.holds;
  return std::make_shared<NameHold>(shared_from_this(), found->second.version, /*creator=*/false);
}

VersionId NameTable::Resolve(const std::string& name, uint64_t number) const {
  absl::MutexLock lock(&mu_);
  const auto named = [&](const Entry& entry) { return entry.version->terms().name == name; };
  if (const auto own = versions_.find(number); own != versions_.end() && named(own->second)) {
    return number;
  }
  const auto found = std::find_if(versions_.rbegin(), versions_.rend(), [&](const auto& each) {
    const Entry& entry = each.second;
    return named(entry) && entry.committed && entry.version->revision() == number;
  });
  return found != versions_.rend() ? found->first : number;
}

absl::StatusOr<std::shared_ptr<NameVersion>> NameTable::Peek(const std::string& name) const {
  absl::MutexLock lock(&mu_);
  ASSIGN_OR_RETURN(const VersionId current, Current(name));
  return versions_.at(current).version;
}

absl::Status NameTable::KeepEndpoint(const std::string& name, uint64_t id, EndpointHold endpoint) {
  absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(Current(name).status());
  names_.at(name).endpoints.try_emplace(id, std::move(endpoint));
  return absl::OkStatus();
}

absl::StatusOr<EndpointHold> NameTable::FindEndpoint(const std::string& name, uint64_t id,
                                                     bool drop) {
  absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(Current(name).status());
  std::map<uint64_t, EndpointHold>& endpoints = names_.at(name).endpoints;
  if (!endpoints.contains(id)) {
    return Error(Reason::kNotFound, "%s keeps no endpoint %d; list the name to see those it does",
                 name, id);
  }
  return drop ? std::move(endpoints.extract(id).mapped()) : endpoints.at(id);
}

std::vector<NameInfo> NameTable::List() const {
  std::vector<NameInfo> all;
  absl::MutexLock lock(&mu_);
  for (const auto& [name, slot] : names_) {
    for (const VersionId id : {slot.current, slot.draft}) {
      if (id != 0) all.push_back(Snapshot(*versions_.at(id).version, versions_.at(id)));
    }
  }
  return all;
}

NameInfo NameTable::Describe(const NameVersion& version) const {
  absl::MutexLock lock(&mu_);
  const auto entry = versions_.find(version.terms().version);
  return Snapshot(version, entry != versions_.end() ? entry->second : Entry());
}

size_t NameTable::size() const {
  absl::MutexLock lock(&mu_);
  return names_.size();
}

NameInfo NameTable::Snapshot(const NameVersion& version, const Entry& entry) const {
  NameInfo info = version.Describe();
  info.committed = entry.committed;
  info.stored = entry.stored;
  info.holds = entry.holds;
  info.held_by_lock = entry.holds == 0 && entry.held_by_lock;
  if (entry.holds == 0 && !entry.held_by_lock) {
    info.expires_in = entry.expiry == NameClock::time_point::max()
                          ? absl::InfiniteDuration()
                          : absl::FromChrono(std::max(entry.expiry - NameClock::now(), {}));
  }
  const auto slot = names_.find(info.terms.name);
  if (slot != names_.end() && slot->second.current == info.terms.version) {
    for (const auto& [id, endpoint] : slot->second.endpoints) info.endpoints.push_back(id);
  }
  return info;
}

}  // namespace rdmareg
