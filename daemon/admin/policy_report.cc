#include "daemon/admin/policy_report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/printable.h"
#include "daemon/support/error.h"
#include "daemon/tenant/membership.h"

namespace rdmareg {
namespace {

using Settings = google::protobuf::Map<std::string, std::string>;

std::string Toml(const std::string& text) {
  return "\"" + absl::StrReplaceAll(Printable(text), {{"\\", "\\\\"}, {"\"", "\\\""}}) + "\"";
}
std::string Toml(bool value) { return value ? "true" : "false"; }
std::string Toml(uint32_t number) { return absl::StrCat(number); }
std::string Toml(const Subnet& subnet) { return Toml(subnet.ToString()); }

template <typename T>
std::string Toml(const std::vector<T>& list) {
  if (list.empty()) return R"("any")";
  const auto add = [](std::string* out, const T& element) { *out += Toml(element); };
  return "[" + absl::StrJoin(list, ", ", add) + "]";
}

std::string Toml(const Choice& choice) {
  if (!choice.preset) return Toml(choice.allowed);
  return absl::StrFormat("{ default = %d, allowed = %s }", *choice.preset, Toml(choice.allowed));
}

// Exact, unlike FormatSize.
std::string Amount(uint64_t amount, bool bytes) {
  if (amount == kUnlimited) return R"("unlimited")";
  const char* unit = nullptr;
  for (const char* larger : {"KiB", "MiB", "GiB", "TiB"}) {
    if (!bytes || amount == 0 || amount % 1024 != 0) break;
    amount /= 1024;
    unit = larger;
  }
  return unit == nullptr ? absl::StrCat(amount) : absl::StrCat("\"", amount, unit, "\"");
}

Settings& AddTable(v1::PolicyReport& report, const std::string& name, const Limits& limits) {
  v1::PolicyReport::Table& table = *report.add_tables();
  table.set_name(name);
  Settings& settings = *table.mutable_settings();
  for (const Resource resource : kResources) {
    const std::string key = absl::StrCat("limits.", ResourceName(resource));
    settings[key] = Amount(limits[resource], key.ends_with("bytes"));
  }
  return settings;
}

Settings& AddTable(v1::PolicyReport& report, const std::string& name, const TenantPolicy& policy) {
  Settings& settings = AddTable(report, name, policy.limits);
  settings["limits.bandwidth"] = Amount(policy.bandwidth, true);
  settings["weight"] = Toml(policy.weight);
  settings["devices"] = Toml(policy.devices);
  settings["direct"] = Toml(policy.allow_direct);
  settings["peers"] = Toml(policy.peers);
  settings["sources"] = Toml(policy.sources);
  settings["traffic_class"] = Toml(policy.traffic_class);
  settings["service_level"] = Toml(policy.service_level);
  settings["pkey"] = Toml(policy.pkey);
  const bool endless = policy.max_name_ttl == absl::InfiniteDuration();
  settings["max_name_ttl"] =
      Toml(endless ? "unlimited" : absl::FormatDuration(policy.max_name_ttl));
  return settings;
}

// With the names that have no id yet.
void AddMembers(const Policy& policy, const TenantRule& rule, Account::Role role,
                Settings& settings) {
  const bool users = role == Account::Role::kUser;
  std::vector<std::string> members;
  for (const uint32_t id : users ? rule.uids : rule.gids) members.push_back(Toml(id));
  for (const Account& account : policy.unresolved) {
    if (account.tenant == rule.name && account.role == role) members.push_back(Toml(account.name));
  }
  if (!members.empty())
    settings[users ? "users" : "groups"] = "[" + absl::StrJoin(members, ", ") + "]";
}

void AddRule(v1::PolicyReport& report, const Policy& policy, const TenantRule& rule) {
  const bool dotted = rule.name.find('.') != std::string::npos;
  Settings& settings =
      AddTable(report, "tenants." + (dotted ? Toml(rule.name) : rule.name), rule.policy);
  AddMembers(policy, rule, Account::Role::kUser, settings);
  AddMembers(policy, rule, Account::Role::kGroup, settings);
  if (rule.directory) settings["directory"] = Toml(true);
  if (!rule.per_job()) return;
  settings["cgroups"] = Toml(rule.cgroups);
  settings["keep_names"] = Toml(rule.keep_names);
}

v1::PolicyReport ReportFor(const Process& process, const Policy& policy) {
  v1::PolicyReport report;
  const auto membership = FindMembership(process.credentials, process.cgroup, policy);
  if (!membership.ok()) {
    report.set_why(std::string(membership.status().message()));
    return report;
  }
  report.set_tenant(membership->tenant);
  report.set_why(Printable(membership->why));
  const std::string name = membership->job ? RuleOfJob(membership->tenant) : membership->tenant;
  for (const TenantRule& rule : policy.tenants) {
    if (rule.name == name) AddRule(report, policy, rule);
  }
  if (report.tables().empty()) AddTable(report, "defaults", policy.defaults);
  return report;
}

}  // namespace

absl::StatusOr<v1::PolicyReport> ReportPolicy(const Host& host, const v1::PolicyRequest& request) {
  const std::shared_ptr<const Policy> policy = host.tenants.policy();
  if (request.has_pid()) {
    ASSIGN_OR_RETURN(const Process process, ReadProcess(static_cast<pid_t>(request.pid())));
    return ReportFor(process, *policy);
  }
  if (request.has_user()) {
    const auto& gids = request.user().gids();
    return ReportFor({{.uid = request.user().uid(), .gids = {gids.begin(), gids.end()}}}, *policy);
  }
  v1::PolicyReport report;
  AddTable(report, "host", policy->host)["admit_unlisted"] = Toml(policy->admit_unlisted);
  AddTable(report, "defaults", policy->defaults);
  for (const TenantRule& rule : policy->tenants) AddRule(report, *policy, rule);
  return report;
}

}  // namespace rdmareg
