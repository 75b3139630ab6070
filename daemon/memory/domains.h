#ifndef RDMAREG_DAEMON_MEMORY_DOMAINS_H_
#define RDMAREG_DAEMON_MEMORY_DOMAINS_H_

#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/device/device.h"

namespace rdmareg {

// One tenant's protection domain on each device. Each lives for as long as something uses it.
// Thread-safe.
class TenantDomains {
 public:
  // May block in the driver.
  absl::StatusOr<std::shared_ptr<Domain>> On(Device& device) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Mutex mu_;
  // A domain keeps its device alive, so the key of an entry that has not expired is not reused.
  std::map<const Device*, std::weak_ptr<Domain>> domains_ ABSL_GUARDED_BY(mu_);
};

// The domains that one client works in, held so that they last from one call to the next: its
// tenant's, or in direct mode its own. Thread-safe. Every method may block in the driver.
class ClientDomains {
 public:
  ClientDomains(TenantDomains& tenant, bool direct) : tenant_(tenant), direct_(direct) {}

  absl::StatusOr<std::shared_ptr<Domain>> On(Device& device) ABSL_LOCKS_EXCLUDED(mu_);
  // Lets go of those on devices that have failed.
  void DropFailed() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  using Map = std::map<const Device*, std::shared_ptr<Domain>>;

  TenantDomains& tenant_;
  const bool direct_;
  absl::Mutex mu_;
  Map domains_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_DOMAINS_H_
