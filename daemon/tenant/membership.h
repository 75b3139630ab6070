// Which tenant a peer of the common socket directory belongs to. No function here blocks.
#ifndef RDMAREG_DAEMON_TENANT_MEMBERSHIP_H_
#define RDMAREG_DAEMON_TENANT_MEMBERSHIP_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/tenant/cgroup.h"
#include "daemon/tenant/identity.h"
#include "daemon/tenant/policy.h"

namespace rdmareg {

struct Membership {
  std::string tenant;
  std::optional<Cgroup> job;
  std::string why;  // For the operator.
};

bool HasJobRules(const Policy& policy);

// With an empty `cgroup`, only the credentials count.
absl::StatusOr<Membership> FindMembership(const Peer& peer, const std::string& cgroup,
                                          const Policy& policy);

// A job's tenant is named RULE/LEAF#ID, so that no later cgroup can get what it had. If the rule
// keeps names it is RULE/PATH instead, so that the next cgroup at that path does.
std::string JobTenantName(const TenantRule& rule, const Cgroup& job);
// Empty unless the tenant is a job's.
std::string RuleOfJob(const std::string& tenant);
bool NamesEndWithJob(const std::string& tenant);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_MEMBERSHIP_H_
