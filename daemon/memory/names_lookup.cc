// What can be asked of a NameTable, and its kept endpoints.
#include <algorithm>
#include <utility>

#include "daemon/memory/names.h"
#include "daemon/support/error.h"

namespace rdmareg {

absl::Status NameTable::CheckFree(const std::string& name, bool replace) const {
  absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(Vacancy(name, replace));
  if (names_.contains(name)) return absl::OkStatus();
  return tenant().quota().Reserve(Resource::kNames).status();
}

absl::Status NameTable::Vacancy(const std::string& name, bool replace) const {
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
  for (const auto& [ended, why] : fates_) {
    if (ended != name) continue;
    return Error(ReasonOf(why), "the name %s is gone: %s; create it again", name, why.message());
  }
  return Error(Reason::kNotFound, "tenant %s has no name %s; create and commit it, or wait for it",
               tenant().name(), name);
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

absl::StatusOr<std::shared_ptr<NameVersion>> NameTable::Peek(const std::string& name) const {
  absl::MutexLock lock(&mu_);
  ASSIGN_OR_RETURN(const VersionId current, Current(name));
  return versions_.at(current).version;
}

absl::Status NameTable::KeepEndpoint(const std::string& name, uint64_t id, KeptEndpoint endpoint) {
  absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(Current(name).status());
  names_.at(name).endpoints.try_emplace(id, std::move(endpoint));
  return absl::OkStatus();
}

absl::StatusOr<NameTable::KeptEndpoint> NameTable::FindEndpoint(const std::string& name,
                                                                uint64_t id, bool drop) {
  absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(Current(name).status());
  std::map<uint64_t, KeptEndpoint>& endpoints = names_.at(name).endpoints;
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
  if (entry.holds == 0) {
    info.expires_in = absl::FromChrono(std::max(entry.expiry - NameClock::now(), {}));
  }
  const auto slot = names_.find(info.terms.name);
  if (slot != names_.end() && slot->second.current == info.terms.version) {
    for (const auto& [id, endpoint] : slot->second.endpoints) info.endpoints.push_back(id);
  }
  return info;
}

}  // namespace rdmareg
