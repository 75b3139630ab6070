#include "daemon/session/inbox.h"

#include <utility>

#include "absl/time/clock.h"
#include "daemon/support/error.h"

namespace rdmareg {

absl::Status Inbox::Deliver(uint64_t first_id, std::vector<UniqueFd> fds) {
  absl::Status result;
  std::vector<UniqueFd> unwanted;
  {
    absl::MutexLock lock(&mu_);
    for (size_t i = 0; i < fds.size(); ++i) {
      const uint64_t id = first_id + i;
      if (id == 0 || by_id_.contains(id)) {
        result = Error(Reason::kProtocol, "descriptor id %d is 0 or in use; choose a new one", id);
      } else if (auto charge = tenant_.quota().Reserve(Resource::kDescriptors); charge.ok()) {
        Add(id, TenantFd{*std::move(charge), std::move(fds[i])});
        continue;
      } else {
        Add(id, charge.status());
      }
      unwanted.push_back(std::move(fds[i]));
    }
  }
  arrival_.SignalAll();
  tenant_.Discard(std::move(unwanted));
  DropOlderThan(absl::InfinitePast());
  return result;
}

void Inbox::NoteLost(uint64_t first_id, uint32_t count) {
  const absl::Status lost =
      Error(Reason::kExhausted,
            "the daemon is out of descriptors; try again, or ask the operator to raise its limit");
  {
    absl::MutexLock lock(&mu_);
    for (uint32_t i = 0; i < count; ++i) {
      if (!by_id_.contains(first_id + i)) Add(first_id + i, lost);
    }
  }
  arrival_.SignalAll();
  DropOlderThan(absl::InfinitePast());
}

Inbox::Taken Inbox::Take(std::span<const uint64_t> ids) {
  const absl::Time deadline = absl::Now() + kArrivalTimeout;
  Taken taken;
  absl::MutexLock lock(&mu_);
  for (const uint64_t id : ids) {
    if (taken.contains(id)) continue;
    while (id != 0 && !by_id_.contains(id) && !closed_ && absl::Now() < deadline) {
      arrival_.WaitWithDeadline(&mu_, deadline);
    }
    if (auto entry = by_id_.extract(id)) {
      taken.emplace(id, std::move(entry.mapped()->fd));
      pending_.erase(entry.mapped());
    } else {
      taken.emplace(id, Error(Reason::kNotFound,
                              "no descriptor with id %d has arrived; send it on fd.sock before "
                              "each call that names it",
                              id));
    }
  }
  return taken;
}

bool Inbox::Expire() { return DropOlderThan(absl::Now() - kLifetime); }

void Inbox::Close() {
  {
    absl::MutexLock lock(&mu_);
    closed_ = true;
  }
  arrival_.SignalAll();
  DropOlderThan(absl::InfiniteFuture());
}

void Inbox::Add(uint64_t id, absl::StatusOr<TenantFd> fd) {
  by_id_[id] = pending_.insert(pending_.end(), {id, absl::Now(), std::move(fd)});
}

bool Inbox::DropOlderThan(absl::Time time) {
  std::list<PendingFd> dropped;
  bool left = false;
  {
    absl::MutexLock lock(&mu_);
    const size_t room = closed_ ? 0 : kWindow;
    while (pending_.size() > room || (!pending_.empty() && pending_.front().arrived < time)) {
      by_id_.erase(pending_.front().id);
      dropped.splice(dropped.end(), pending_, pending_.begin());
    }
    left = !pending_.empty();
  }
  std::vector<UniqueFd> fds;
  for (PendingFd& entry : dropped) {
    if (entry.fd.ok()) fds.push_back(std::move(entry.fd->fd));
  }
  tenant_.Discard(std::move(fds));
  return left;
}

}  // namespace rdmareg
