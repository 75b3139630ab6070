// Every key of the configuration file, and what it takes.
#include "daemon/tenant/config_schema.h"

#include <grp.h>
#include <pwd.h>
#include <sys/types.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "daemon/support/error.h"
#include "daemon/support/units.h"

namespace rdmareg {
namespace {

// A lookup may block: the host's database of users and groups can be on the network.
template <typename Entry, typename Id, typename Lookup>
absl::StatusOr<Id> FindAccount(const char* kind, const std::string& name, Lookup lookup,
                               Id Entry::*id) {
  // A group's entry lists all its members, so it has no bound.
  for (std::vector<char> buffer(1024);; buffer.resize(2 * buffer.size())) {
    Entry entry{};
    Entry* found = nullptr;
    const int error = lookup(name.c_str(), &entry, buffer.data(), buffer.size(), &found);
    if (found != nullptr) return entry.*id;
    if (error == ERANGE) continue;
    if (error != 0 && error != ENOENT) {
      return SystemError(Reason::kUnavailable, error, absl::StrFormat("cannot look up %s", name));
    }
    return Error(Reason::kNotFound, R"(expected a %s of this host or a number, not "%s")", kind,
                 name);
  }
}

absl::StatusOr<uid_t> FindUser(const std::string& name) {
  return FindAccount("user", name, getpwnam_r, &passwd::pw_uid);
}

absl::StatusOr<gid_t> FindGroup(const std::string& name) {
  return FindAccount("group", name, getgrnam_r, &group::gr_gid);
}

using Reader = ConfigValue::Reader;
using Schema = ConfigValue::Schema;

constexpr uint64_t kVersion = 1;

template <typename T, typename Parse>
Reader Into(T& target, Parse parse) {
  return [&target, parse](const ConfigValue& value) -> absl::Status {
    ASSIGN_OR_RETURN(target, std::invoke(parse, value));
    return absl::OkStatus();
  };
}

template <typename T, typename Parse>
Reader ListInto(std::vector<T>& target, Parse parse) {
  return [&target, parse](const ConfigValue& list) -> absl::Status {
    for (const ConfigValue& element : list.Elements()) {
      RETURN_IF_ERROR(Into(target.emplace_back(), parse)(element));
    }
    return absl::OkStatus();
  };
}

// A list of what is allowed, in place of the inherited one. In a Policy an empty list allows all,
// which is not what a person who writes [] expects.
template <typename T, typename Parse>
Reader Restriction(std::vector<T>& target, Parse parse) {
  return [&target, parse](const ConfigValue& list) {
    target.clear();
    if (list.Is("any")) return absl::OkStatus();
    if (list.Elements().empty()) return list.Fail(R"(expected at least one entry, or "any")");
    return ListInto(target, parse)(list);
  };
}

Reader Table(Schema schema) {
  return [schema = std::move(schema)](const ConfigValue& table) { return table.Read(schema); };
}

absl::StatusOr<Subnet> ReadSubnet(const ConfigValue& value) {
  const std::optional<Subnet> subnet = Subnet::Parse(value.Text().value_or(""));
  if (!subnet) return value.Expected(R"(a subnet such as "10.1.0.0/16" or "fd00::/64")");
  return *subnet;
}

absl::StatusOr<Severity> ReadSeverity(const ConfigValue& value) {
  const std::optional<Severity> severity = ParseSeverity(value.Text().value_or(""));
  if (!severity) return value.Expected(R"("debug", "info", "warning" or "error")");
  return *severity;
}

absl::StatusOr<std::optional<ListenAddress>> ReadListenAddress(const ConfigValue& value) {
  if (value.Is("off")) return std::nullopt;
  const auto address = ListenAddress::Parse(
      value.is_integer() ? absl::StrCat(value.Integer(kUnlimited).value_or(kUnlimited))
                         : value.Text().value_or(""));
  if (!address.ok())
    return value.Expected(R"("off", a port, or an IPv4 address such as "127.0.0.1:9747")");
  return *address;
}

Reader ChoiceInto(Choice& choice, uint32_t most) {
  const auto number = [most](const ConfigValue& value) { return value.Integer(most); };
  return Table({
      {"default", Into(choice.preset, number)},
      {"allowed", Restriction(choice.allowed, number)},
  });
}

absl::StatusOr<uint32_t> ReadRingThreads(const ConfigValue& value) {
  const auto count = static_cast<uint32_t>(value.Integer(1024).value_or(0));
  if (count > 0 || value.Is("auto")) return count;
  return value.Expected(R"("auto", or a whole number from 1 to 1024)");
}

absl::StatusOr<gid_t> ReadGroup(const ConfigValue& value) {
  const std::string name = value.Text().value_or("");
  if (!std::ranges::all_of(name, absl::ascii_isdigit)) return value.Locate(FindGroup(name));
  return value.Integer(std::numeric_limits<gid_t>::max() - 1);
}

// Adds `limits`, which has the keys in `resources` and one for each quota. Each limit is known by
// its dotted key too, so that is what "bytes" suggests.
Schema WithLimits(Limits& limits, Schema schema, Schema resources = {}) {
  for (const Resource resource : kResources) {
    const auto read = [resource](const ConfigValue& value) { return ReadLimit(resource, value); };
    resources.emplace_back(ResourceName(resource), Into(limits[resource], read));
  }
  for (const auto& [key, reader] : resources) schema.emplace_back("limits." + key, reader);
  schema.emplace_back("limits", Table(std::move(resources)));
  return schema;
}

Schema PolicySchema(TenantPolicy& policy) {
  return WithLimits(policy.limits,
                    {
                        {"devices", Restriction(policy.devices, &ConfigValue::Text)},
                        {"direct", Into(policy.allow_direct, &ConfigValue::Boolean)},
                        {"peers", Restriction(policy.peers, ReadSubnet)},
                        {"sources", Restriction(policy.sources, ReadSubnet)},
                        {"traffic_class", ChoiceInto(policy.traffic_class, 255)},
                        {"service_level", ChoiceInto(policy.service_level, 15)},
                        {"pkey", ChoiceInto(policy.pkey, 0xffff)},
                        {"max_name_ttl", Into(policy.max_name_ttl, &ConfigValue::Duration)},
                        {"weight", Into(policy.weight, ReadWeight)},
                    },
                    {{"bandwidth", Into(policy.bandwidth, ReadBandwidth)}});
}

// The users, or the groups, that tenants have named so far. One in two tenants is a mistake.
class Members {
 public:
  using Lookup = absl::StatusOr<uint32_t> (*)(const std::string&);
  explicit Members(Lookup lookup) : lookup_(lookup) {}

  Reader Into(std::vector<uint32_t>& ids, const std::string& tenant) {
    return ListInto(ids, [this, tenant](const ConfigValue& value) { return Claim(value, tenant); });
  }

 private:
  absl::StatusOr<uint32_t> Claim(const ConfigValue& value, const std::string& tenant) {
    const std::string name = value.Text().value_or("");
    uint32_t id = 0;
    if (std::all_of(name.begin(), name.end(), absl::ascii_isdigit)) {
      // The kernel reserves the largest id.
      ASSIGN_OR_RETURN(id, value.Integer(std::numeric_limits<uint32_t>::max() - 1));
    } else {
      ASSIGN_OR_RETURN(id, value.Locate(lookup_(name)));
    }
    const std::string& owner = tenants_.try_emplace(id, tenant).first->second;
    if (owner == tenant) return id;
    return value.Fail(absl::StrCat("id ", id, " is in tenant ", owner, " too; expected it in one"));
  }

  const Lookup lookup_;
  std::map<uint32_t, std::string> tenants_;
};

absl::Status ReadTenants(const ConfigValue& table, Policy& policy) {
  const absl::StatusOr<std::vector<ConfigValue>> tenants = table.Members();
  if (!tenants.ok()) return table.Expected("a table for each tenant, as in [tenants.NAME]");

  Members users(FindUser);
  Members groups(FindGroup);
  for (const ConfigValue& tenant : *tenants) {
    if (const absl::Status named = CheckTenantName(tenant.name()); !named.ok()) {
      return tenant.Fail(std::string(named.message()));
    }
    TenantRule rule{.name = tenant.name(), .policy = policy.defaults};
    Schema schema = PolicySchema(rule.policy);
    schema.insert(schema.begin(), {
                                      {"users", users.Into(rule.uids, rule.name)},
                                      {"groups", groups.Into(rule.gids, rule.name)},
                                      {"directory", Into(rule.directory, &ConfigValue::Boolean)},
                                  });
    RETURN_IF_ERROR(tenant.Read(schema));
    if (rule.uids.empty() && rule.gids.empty() && !rule.directory) {
      return tenant.Fail("nobody is in it; expected `users`, `groups` or `directory = true`");
    }
    policy.tenants.push_back(std::move(rule));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<uint64_t> ReadLimit(Resource resource, const ConfigValue& value) {
  if (value.Is("unlimited")) return kUnlimited;
  if (std::string_view(ResourceName(resource)).ends_with("bytes")) return value.Size();
  const absl::StatusOr<uint64_t> count = value.Integer(kUnlimited);
  return count.ok() ? count : value.Expected(R"(a whole number or "unlimited")");
}

absl::StatusOr<uint64_t> ReadBandwidth(const ConfigValue& value) {
  if (value.Is("unlimited")) return kUnlimited;
  const absl::StatusOr<std::string> text = value.Text();
  ASSIGN_OR_RETURN(const uint64_t rate, text.ok() ? value.Locate(ParseRate(*text))
                                                  : value.Integer(kUnlimited).value_or(0));
  if (rate > 0) return rate;
  return value.Expected(R"(a rate above 0 such as "25Gbit/s" or "2GB/s", or "unlimited")");
}

absl::StatusOr<uint32_t> ReadWeight(const ConfigValue& value) {
  const auto weight = static_cast<uint32_t>(value.Integer(kMaxWeight).value_or(0));
  if (weight > 0) return weight;
  return value.Expected(absl::StrCat("a whole number from 1 to ", kMaxWeight));
}

absl::Status CheckVersion(const ConfigValue& document) {
  ASSIGN_OR_RETURN(const std::vector<ConfigValue> members, document.Members());
  for (const ConfigValue& member : members) {
    if (member.name() == "version" && member.Integer(kVersion).value_or(0) != kVersion) {
      return member.Expected(absl::StrCat(kVersion, ", the only version that this release reads"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Config> ReadConfig(const ConfigValue& document) {
  RETURN_IF_ERROR(CheckVersion(document));

  Config config;
  Policy& policy = config.policy;
  // Tenants start from the defaults, wherever in the file those are.
  std::optional<ConfigValue> tenants;
  RETURN_IF_ERROR(document.Read({
      {"version", [](const ConfigValue&) { return absl::OkStatus(); }},
      {"daemon", Table({
                     {"devices", Restriction(config.devices, &ConfigValue::Text)},
                     {"log_level", Into(config.log_level, ReadSeverity)},
                     {"metrics", Into(config.metrics, ReadListenAddress)},
                     {"reader_groups", ListInto(policy.reader_gids, ReadGroup)},
                     {"ring_threads", Into(config.ring_threads, ReadRingThreads)},
                 })},
      {"host", Table(WithLimits(policy.host, {{"admit_unlisted", Into(policy.admit_unlisted,
                                                                      &ConfigValue::Boolean)}}))},
      {"defaults", Table(PolicySchema(policy.defaults))},
      {"tenants",
       Into(tenants, [](const ConfigValue& value) { return absl::StatusOr<ConfigValue>(value); })},
  }));
  if (tenants) RETURN_IF_ERROR(ReadTenants(*tenants, policy));
  return config;
}

}  // namespace rdmareg
