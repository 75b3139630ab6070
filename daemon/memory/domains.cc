#include "daemon/memory/domains.h"

#include "daemon/support/error.h"

namespace rdmareg {

absl::StatusOr<std::shared_ptr<Domain>> TenantDomains::On(Device& device) {
  {
    absl::MutexLock lock(&mu_);
    if (std::shared_ptr<Domain> domain = domains_[&device].lock()) return domain;
  }
  // If another thread wins the race, this one is destroyed after the lock is released.
  ASSIGN_OR_RETURN(std::shared_ptr<Domain> made, device.CreateDomain());
  absl::MutexLock lock(&mu_);
  std::weak_ptr<Domain>& entry = domains_[&device];
  if (std::shared_ptr<Domain> winner = entry.lock()) return winner;
  entry = made;
  return made;
}

absl::StatusOr<std::shared_ptr<Domain>> ClientDomains::On(Device& device) {
  {
    absl::MutexLock lock(&mu_);
    if (const auto held = domains_.find(&device); held != domains_.end()) return held->second;
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<Domain> domain,
                   direct_ ? device.CreateExportedDomain() : tenant_.On(device));
  absl::MutexLock lock(&mu_);
  return domains_.try_emplace(&device, domain).first->second;
}

void ClientDomains::DropFailed() {
  Map doomed;
  absl::MutexLock lock(&mu_);
  for (auto entry = domains_.begin(); entry != domains_.end();) {
    const auto current = entry++;
    if (current->first->health() == Health::kFailed) doomed.insert(domains_.extract(current));
  }
}

}  // namespace rdmareg
