// What the operator has decided. A value is immutable once in use; a reload replaces it whole.
#ifndef RDMAREG_DAEMON_TENANT_POLICY_H_
#define RDMAREG_DAEMON_TENANT_POLICY_H_

#include <sys/types.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "daemon/support/pattern.h"
#include "daemon/support/subnet.h"
#include "daemon/tenant/limits.h"

namespace rdmareg {

// An endpoint setting that affects the whole fabric.
struct Choice {
  std::optional<uint32_t> preset;  // For an endpoint that names none. Always allowed.
  std::vector<uint32_t> allowed;   // Empty allows any.
};

inline constexpr uint32_t kMaxTrafficClass = 255;
inline constexpr uint32_t kMaxServiceLevel = 15;
inline constexpr uint32_t kMaxPkey = 0xffff;

inline constexpr uint32_t kMaxWeight = 10'000;

struct TenantPolicy {
  bool AllowsDevice(const std::string& name) const { return Selects(devices, name); }

  Limits limits = DefaultTenantLimits();
  uint32_t weight = 1;                         // Its part of a NIC that others want too.
  uint64_t bandwidth = kUnlimited;             // Bytes a second, on all NICs together.
  std::vector<std::string> devices;            // Patterns. Empty allows all.
  std::vector<std::string> preferred_devices;  // Among those that are equally near.
  bool allow_direct = false;

  std::vector<Subnet> peers;    // Where endpoints may connect to. Empty allows any address.
  std::vector<Subnet> sources;  // The GIDs they may use, preferred first. Empty allows any.
  Choice traffic_class;
  Choice service_level;
  Choice pkey;

  absl::Duration max_name_ttl = absl::Hours(24);

  std::map<std::string, std::string> labels;  // For operators to read.
};

// A tenant named in the configuration. With `cgroups` it is no tenant itself: it makes one of each
// cgroup that matches, a job, and its uids and gids only limit whose processes that applies to.
struct TenantRule {
  bool per_job() const { return !cgroups.empty(); }

  std::string name;
  std::vector<uid_t> uids;
  std::vector<gid_t> gids;           // Primary or supplementary.
  bool directory = false;            // It has the socket directory tenants/NAME.
  std::vector<std::string> cgroups;  // Patterns, each starting with '/'.
  bool keep_names = false;           // A job's names outlive its cgroup.
  TenantPolicy policy;
};

// A user or group that the configuration names, and whose id is not among the policy's.
struct Account {
  enum class Role : uint8_t { kUser, kGroup, kReaderGroup };

  Role role = Role::kUser;
  std::string tenant;  // Empty for a reader group.
  std::string name;    // Or a number.
  std::string where;   // "FILE:LINE: KEY"
  std::string problem;
  bool lookup_failed = true;  // So it may exist, and anybody may be it or be in it.
};

struct Policy {
  Limits host = DefaultHostLimits();
  TenantPolicy defaults;
  // Whether a uid that no rule names may connect, as the tenant "uid:N" with the defaults.
  bool admit_unlisted = true;
  std::vector<gid_t> reader_gids;   // Their members see every tenant's figures.
  std::vector<TenantRule> tenants;  // A uid beats a group; among equals the first wins.
  std::vector<Account> unresolved;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_POLICY_H_
