#include "daemon/tenant/membership.h"

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

using Role = Account::Role;

bool ListsUser(const TenantRule& rule, const Peer& peer) {
  return absl::c_linear_search(rule.uids, peer.uid);
}

bool ListsGroup(const TenantRule& rule, const Peer& peer) {
  return absl::c_find_first_of(rule.gids, peer.gids) != rule.gids.end();
}

// A peer that the rule does not list might still be in it, and a later rule might allow it more.
absl::Status CheckListIsWhole(const Policy& policy, const TenantRule& rule, Role role,
                              const Peer& peer) {
  for (const Account& account : policy.unresolved) {
    if (account.tenant != rule.name || account.role != role || !account.lookup_failed) continue;
    return Error(Reason::kDenied,
                 "the daemon cannot tell the tenant of uid %d while the host's lookup of users and "
                 "groups is failing; try again, or ask the operator to run `rdmaregctl doctor`",
                 peer.uid);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> AppliesToJobsOf(const Policy& policy, const TenantRule& rule,
                                     const Peer& peer) {
  if (ListsUser(rule, peer) || ListsGroup(rule, peer)) return true;
  RETURN_IF_ERROR(CheckListIsWhole(policy, rule, Role::kUser, peer));
  RETURN_IF_ERROR(CheckListIsWhole(policy, rule, Role::kGroup, peer));
  const auto is_its = [&](const Account& account) { return account.tenant == rule.name; };
  return rule.uids.empty() && rule.gids.empty() && absl::c_none_of(policy.unresolved, is_its);
}

absl::StatusOr<Membership> ByCredentials(const Peer& peer, const Policy& policy) {
  for (const TenantRule& rule : policy.tenants) {
    if (rule.per_job() || !ListsUser(rule, peer)) continue;
    return Membership{.tenant = rule.name, .why = "the tenant lists its user"};
  }
  for (const TenantRule& rule : policy.tenants) {
    if (!rule.per_job()) RETURN_IF_ERROR(CheckListIsWhole(policy, rule, Role::kUser, peer));
  }
  for (const TenantRule& rule : policy.tenants) {
    if (rule.per_job()) continue;
    if (ListsGroup(rule, peer)) {
      return Membership{.tenant = rule.name, .why = "the tenant lists one of its groups"};
    }
    RETURN_IF_ERROR(CheckListIsWhole(policy, rule, Role::kGroup, peer));
  }
  if (policy.admit_unlisted) {
    return Membership{.tenant = absl::StrCat("uid:", peer.uid), .why = "no tenant lists it"};
  }
  return Error(Reason::kDenied,
               "uid %d belongs to no tenant; ask the operator to add it to the configuration",
               peer.uid);
}

// Leaves no ':', which marks a declared tenant, and no '#'.
std::string Escape(const std::string& path) {
  std::string plain;
  for (const char c : path) {
    if (absl::ascii_isalnum(c) || absl::StrContains("/._-@", c)) {
      plain += c;
    } else {
      absl::StrAppendFormat(&plain, "%%%02X", static_cast<unsigned char>(c));
    }
  }
  return plain;
}

}  // namespace

bool HasJobRules(const Policy& policy) {
  return absl::c_any_of(policy.tenants, [](const TenantRule& rule) { return rule.per_job(); });
}

absl::StatusOr<Membership> FindMembership(const Peer& peer, const std::string& cgroup,
                                          const Policy& policy) {
  std::string aside;
  for (const TenantRule& rule : policy.tenants) {
    for (const std::string& pattern : rule.cgroups) {
      const std::optional<Cgroup> job = Cgroup::Containing(cgroup, pattern);
      if (!job) continue;
      ASSIGN_OR_RETURN(const bool applies, AppliesToJobsOf(policy, rule, peer));
      if (!applies) continue;
      if (job->MadeByRoot()) {
        return Membership{JobTenantName(rule, *job), job, "its cgroup matches " + pattern};
      }
      // Each new one would come with a new quota.
      aside = absl::StrCat(", and ", job->path, " is no job because a user could have made it");
    }
  }
  ASSIGN_OR_RETURN(Membership membership, ByCredentials(peer, policy));
  membership.why += aside;
  return membership;
}

std::string JobTenantName(const TenantRule& rule, const Cgroup& job) {
  if (rule.keep_names) return rule.name + Escape(job.path);
  return absl::StrCat(rule.name, Escape(job.path.substr(job.path.rfind('/'))), "#", job.id);
}

std::string RuleOfJob(const std::string& tenant) {
  const size_t slash = tenant.find('/');
  return slash == std::string::npos || absl::StrContains(tenant, ':') ? ""
                                                                      : tenant.substr(0, slash);
}

bool NamesEndWithJob(const std::string& tenant) { return absl::StrContains(tenant, '#'); }

}  // namespace rdmareg
