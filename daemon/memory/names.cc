// How versions come and go. names_lookup.cc has the table's questions.
#include "daemon/memory/names.h"

#include <algorithm>
#include <utility>

#include "daemon/support/error.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

constexpr size_t kFatesKept = 256;

}  // namespace

// What a change leaves to be done outside the lock, in order. Declare it before the lock.
class NameTable::Afterwards {
 public:
  ~Afterwards() {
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

NameHold::~NameHold() { table_->LetGo(version_->terms().version, creator_); }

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
  RETURN_IF_ERROR(Vacancy(name, replace));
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
  const bool stored = !hold->version().terms().ipc && keeper_.Store(hold->version());

  Afterwards afterwards;
  absl::MutexLock lock(&mu_);
  const absl::StatusOr<Entry*> draft = Draft(name, id, writer);
  if (!draft.ok()) {
    if (stored && !closed_) afterwards.Run([this, id] { keeper_.Unstore(id); });
    return draft.status();
  }
  (*draft)->committed = true;
  (*draft)->stored = stored;
  Remember(name, absl::OkStatus());
  Resume([&](const Waiter& waiter) { return waiter.name == name; }, afterwards);
  Name& slot = names_.at(name);
  const VersionId replaced = std::exchange(slot.current, std::exchange(slot.draft, 0));
  if (replaced != 0) Vacate(replaced, afterwards);
  return absl::OkStatus();
}

void NameTable::LetGo(VersionId id, bool creator) {
  Afterwards afterwards;
  absl::MutexLock lock(&mu_);
  Entry& entry = versions_.at(id);
  const NameTerms& terms = entry.version->terms();
  const bool orphaned = creator && terms.ipc;
  if (orphaned && entry.holds > 1) {
    // Its owner may now free the memory, or put something else there.
    afterwards.Run([version = entry.version] {
      version->RevokeParts(absl::StrFormat("the owner of %s has let go", version->terms().name));
    });
  }
  if (orphaned || (entry.holds == 1 && !entry.committed)) Retire(id, absl::OkStatus(), afterwards);
  if (--entry.holds > 0) return;
  if (Retired(entry)) return afterwards.Destroy(versions_.extract(id));

  const absl::Duration ttl = std::min(terms.ttl, tenant().policy()->max_name_ttl);
  entry.expiry = NameClock::now() + absl::ToChronoNanoseconds(ttl);
  WakeBy(entry.expiry, afterwards);
}

void NameTable::OnRevoked(VersionId id, const std::string& why) {
  Afterwards afterwards;
  absl::MutexLock lock(&mu_);
  Retire(id, MakeError(Reason::kRevoked, why), afterwards);
}

absl::Status NameTable::Remove(const std::string& name, const absl::Status& why) {
  Afterwards afterwards;
  absl::MutexLock lock(&mu_);
  ASSIGN_OR_RETURN(const VersionId current, Current(name));
  Retire(current, why, afterwards);
  return absl::OkStatus();
}

size_t NameTable::RemoveIf(absl::FunctionRef<bool(const NameInfo&)> doomed,
                           const absl::Status& why) {
  std::vector<NameInfo> chosen = List();
  std::erase_if(chosen, [&](const NameInfo& info) { return !doomed(info); });
  Afterwards afterwards;
  absl::MutexLock lock(&mu_);
  for (const NameInfo& info : chosen) Retire(info.terms.version, why, afterwards);
  return chosen.size();
}

void NameTable::NoteLost(const std::string& name, const absl::Status& why) {
  absl::MutexLock lock(&mu_);
  Remember(name, why);
}

void NameTable::Await(const std::string& name, uint64_t client, NameClock::time_point deadline,
                      absl::AnyInvocable<void()> resume) {
  Afterwards afterwards;
  absl::MutexLock lock(&mu_);
  waiters_.push_back({name, client, deadline, std::move(resume)});
  if (closed_ || Current(name).ok()) {
    Resume([&](const Waiter& waiter) { return waiter.name == name; }, afterwards);
  } else {
    WakeBy(deadline, afterwards);
  }
}

void NameTable::EndWaits(uint64_t client) {
  Afterwards afterwards;
  absl::MutexLock lock(&mu_);
  Resume([&](const Waiter& waiter) { return waiter.client == client; }, afterwards);
}

void NameTable::Tick() {
  const NameClock::time_point now = NameClock::now();
  NameClock::time_point next = NameClock::time_point::max();
  const auto due = [&](NameClock::time_point when) {
    if (when > now) next = std::min(next, when);
    return when <= now;
  };
  std::vector<VersionId> expired;

  Afterwards afterwards;
  absl::MutexLock lock(&mu_);
  Resume([&](const Waiter& waiter) { return due(waiter.deadline); }, afterwards);
  for (const auto& [id, entry] : versions_) {
    if (entry.holds == 0 && due(entry.expiry)) expired.push_back(id);
  }
  if (next != NameClock::time_point::max()) WakeBy(next, afterwards);
  for (const VersionId id : expired) {
    Retire(id, Error(Reason::kExpired, "it expired, with no client for all of its time limit"),
           afterwards);
  }
}

void NameTable::Close() {
  Afterwards afterwards;
  absl::MutexLock lock(&mu_);
  closed_ = true;
  Resume([](const Waiter&) { return true; }, afterwards);
  std::vector<VersionId> all;
  for (auto& [id, entry] : versions_) {
    entry.stored = false;
    all.push_back(id);
  }
  for (const VersionId id : all) Retire(id, absl::OkStatus(), afterwards);
}

void NameTable::Retire(VersionId id, const absl::Status& why, Afterwards& afterwards) {
  const auto entry = versions_.find(id);
  if (entry == versions_.end() || Retired(entry->second)) return;
  const std::string name = entry->second.version->terms().name;
  Name& slot = names_.at(name);
  if (slot.draft == id) {
    slot.draft = 0;
  } else {
    slot.current = 0;
    afterwards.Destroy(std::exchange(slot.endpoints, {}));
    Remember(name, why);
  }
  if (slot.current == 0 && slot.draft == 0) names_.erase(name);
  if (!why.ok()) {
    afterwards.Run([this, name, why] {
      Log(Severity::kInfo, "name %s of tenant %s ends: %s", name, tenant().name(), why.message());
    });
  }
  Vacate(id, afterwards);
}

// The rest of a retirement, once the name no longer refers to the version.
void NameTable::Vacate(VersionId id, Afterwards& afterwards) {
  Entry& entry = versions_.at(id);
  entry.version->VoidStamp();
  if (std::exchange(entry.stored, false)) afterwards.Run([this, id] { keeper_.Unstore(id); });
  if (entry.holds == 0) afterwards.Destroy(versions_.extract(id));
}

void NameTable::Remember(const std::string& name, const absl::Status& why) {
  std::erase_if(fates_, [&](const auto& fate) { return fate.first == name; });
  if (!why.ok()) fates_.emplace_back(name, why);
  if (fates_.size() > kFatesKept) fates_.pop_front();
}

void NameTable::Resume(absl::FunctionRef<bool(const Waiter&)> due, Afterwards& afterwards) {
  for (Waiter& waiter : std::exchange(waiters_, {})) {
    if (due(waiter)) {
      afterwards.Run([this, resume = std::move(waiter.resume)]() mutable {
        tenant().workers().Post(std::move(resume));
      });
    } else {
      waiters_.push_back(std::move(waiter));
    }
  }
}

void NameTable::WakeBy(NameClock::time_point when, Afterwards& afterwards) {
  afterwards.Run([this, when] { keeper_.WakeBy(shared_from_this(), when); });
}

}  // namespace rdmareg
