#ifndef RDMAREG_DAEMON_TENANT_TENANT_H_
#define RDMAREG_DAEMON_TENANT_TENANT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "base/unique_fd.h"
#include "daemon/tenant/audit.h"
#include "daemon/tenant/bandwidth.h"
#include "daemon/tenant/policy.h"
#include "daemon/tenant/quota.h"
#include "daemon/tenant/stats.h"
#include "daemon/tenant/workers.h"

namespace rdmareg {

// A descriptor that a tenant sent. Closing or examining it can block without limit, so do either
// only on that tenant's workers.
struct TenantFd {
  Charge charge;
  UniqueFd fd;
};

// The unit of trust and quota. Thread-safe; no method blocks.
class Tenant {
 public:
  Tenant(std::string name, TenantPolicy policy, std::shared_ptr<Quota> host_budget);

  const std::string& name() const { return name_; }
  Quota& quota() { return *quota_; }
  Workers& workers() { return workers_; }
  TenantStats& stats() { return stats_; }
  AuditLog& audit() { return audit_; }

  std::shared_ptr<const TenantPolicy> policy() const ABSL_LOCKS_EXCLUDED(mu_);
  void SetPolicy(TenantPolicy policy) ABSL_LOCKS_EXCLUDED(mu_);

  // These follow the policy, and take no lock.
  uint32_t weight() const { return weight_; }
  BandwidthLimit& bandwidth() { return bandwidth_; }

  // A draining tenant keeps what it has and gets nothing new.
  bool draining() const { return draining_; }
  void set_draining(bool draining) { draining_ = draining; }

  // Closes the descriptors on a worker. They are charged until then, over the limit if need be.
  void Discard(std::vector<UniqueFd> fds);

  // Fails if so many are waiting to be closed that nothing more may be read from the tenant.
  absl::Status CheckOverdraft() const;

  // Counts and audits a refusal. `client` is 0 before the handshake.
  void NoteRefusal(uint64_t client, const std::string& action, const absl::Status& why);

 private:
  const std::string name_;
  const std::shared_ptr<Quota> quota_;
  Workers workers_;
  TenantStats stats_;
  AuditLog audit_;
  std::atomic<uint32_t> weight_;
  BandwidthLimit bandwidth_;
  std::atomic<bool> draining_ = false;
  mutable absl::Mutex mu_;
  std::shared_ptr<const TenantPolicy> policy_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_TENANT_H_
