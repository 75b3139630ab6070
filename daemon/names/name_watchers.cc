#include "daemon/names/name_watchers.h"

#include "daemon/support/error.h"

namespace rdmareg {

absl::Status NameWatchers::Add(uint64_t client, const std::string& name, Tell tell) {
  absl::MutexLock lock(&mu_);
  std::map<std::string, Tell>& watched = by_client_[client];
  if (watched.size() == kMaxPerClient && !watched.contains(name)) {
    return Error(Reason::kQuota, "a client can watch %d names; stop watching one", kMaxPerClient);
  }
  tell(revision_of_(name));
  watched[name] = std::move(tell);
  return absl::OkStatus();
}

void NameWatchers::Remove(uint64_t client, const std::string& name) {
  absl::MutexLock lock(&mu_);
  if (const auto found = by_client_.find(client); found != by_client_.end()) {
    found->second.erase(name);
  }
}

void NameWatchers::RemoveAll(uint64_t client) {
  absl::MutexLock lock(&mu_);
  by_client_.erase(client);
}

void NameWatchers::Announce(const std::string& name) {
  absl::MutexLock lock(&mu_);
  const uint64_t revision = revision_of_(name);
  for (const auto& [client, watched] : by_client_) {
    if (const auto found = watched.find(name); found != watched.end()) found->second(revision);
  }
}

}  // namespace rdmareg
