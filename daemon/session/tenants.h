#ifndef RDMAREG_DAEMON_SESSION_TENANTS_H_
#define RDMAREG_DAEMON_SESSION_TENANTS_H_

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "daemon/memory/domains.h"
#include "daemon/memory/region_cache.h"
#include "daemon/names/name_table.h"
#include "daemon/tenant/policy.h"
#include "daemon/tenant/tenant.h"

namespace rdmareg {

// A tenant, and what each layer keeps for it. Destruction never blocks.
struct TenantState {
  TenantState(std::shared_ptr<Tenant> owner, EventLoop& loop, NameStore& store)
      : tenant(std::move(owner)),
        regions(std::make_shared<RegionCache>(tenant)),
        names(std::make_shared<NameTable>(regions, loop, store)) {}

  const std::shared_ptr<Tenant> tenant;
  TenantDomains domains;
  const std::shared_ptr<RegionCache> regions;
  const std::shared_ptr<NameTable> names;
  std::atomic<bool> was_revoked = false;  // This ends its stored names that wait for a NIC.
};

// Every tenant, and the policy in force. One that the policy does not name comes into being on
// first use, and may be forgotten once it holds nothing. Thread-safe; no method blocks.
class Tenants {
 public:
  Tenants(Policy policy, EventLoop& loop, NameStore& store);

  std::shared_ptr<TenantState> FindOrAdd(const std::string& name) ABSL_LOCKS_EXCLUDED(mu_);
  // Null if there is none.
  std::shared_ptr<TenantState> Find(const std::string& name) const ABSL_LOCKS_EXCLUDED(mu_);
  std::vector<std::shared_ptr<TenantState>> All() const ABSL_LOCKS_EXCLUDED(mu_);

  std::shared_ptr<const Policy> policy() const ABSL_LOCKS_EXCLUDED(mu_);
  // Applies to new work at once. Clients stay in their tenants, and nothing is taken away. A tenant
  // whose rule has gone keeps its policy for as long as it lasts.
  void SetPolicy(Policy policy) ABSL_LOCKS_EXCLUDED(mu_);

  // Makes or changes a tenant that no rule names. Its policy is the defaults as `amend` leaves
  // them, now and after each reload.
  using Amendment = std::function<void(TenantPolicy&)>;
  void Declare(const std::string& name, Amendment amend) ABSL_LOCKS_EXCLUDED(mu_);
  // Forgets such a tenant, or a job's, if it holds nothing.
  void Withdraw(const std::string& name) ABSL_LOCKS_EXCLUDED(mu_);

  Quota& host_budget() const { return *host_budget_; }

 private:
  // For a job, that is the rule which made it.
  const TenantRule* RuleFor(const std::string& name) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  TenantPolicy PolicyFor(const std::string& name) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Add(const std::string& name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ForgetIdle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  EventLoop& loop_;
  NameStore& store_;
  const std::shared_ptr<Quota> host_budget_;
  mutable absl::Mutex mu_;
  std::shared_ptr<const Policy> policy_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, std::shared_ptr<TenantState>> tenants_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, Amendment> declared_ ABSL_GUARDED_BY(mu_);
  size_t prune_at_ ABSL_GUARDED_BY(mu_) = 0;  // At this many, the idle ones are forgotten.
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_TENANTS_H_
