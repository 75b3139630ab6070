// Every key of the configuration file, and what it takes.
#include "daemon/tenant/config_schema.h"

#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "daemon/device/sysfs.h"
#include "daemon/support/error.h"
#include "daemon/support/units.h"
#include "daemon/tenant/accounts.h"

namespace rdmareg {
namespace {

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

template <typename T>
Reader Into(T& target, absl::Status (*read)(const ConfigValue&, T&)) {
  return [&target, read](const ConfigValue& value) { return read(value, target); };
}

// A list of what is allowed, in place of the inherited one. In a Policy an empty list allows all,
// which is not what a person who writes [] expects. `add` takes each element.
template <typename T>
absl::Status ReadRestriction(const ConfigValue& list, std::vector<T>& target, const Reader& add) {
  target.clear();
  const std::vector<ConfigValue> elements = list.Elements();
  if (elements.empty()) return list.Fail(R"(expected at least one entry, or "any")");
  if (elements.size() == 1 && (elements[0].Is("any") || elements[0].Is("all"))) {
    return absl::OkStatus();
  }
  for (const ConfigValue& element : elements) RETURN_IF_ERROR(add(element));
  return absl::OkStatus();
}

Reader Table(Schema schema) {
  return [schema = std::move(schema)](const ConfigValue& table) { return table.Read(schema); };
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
  return [&choice, most](const ConfigValue& value) { return ReadChoice(value, most, choice); };
}

absl::StatusOr<uint32_t> ReadRingThreads(const ConfigValue& value) {
  const auto count = static_cast<uint32_t>(value.Integer(1024).value_or(0));
  if (count > 0 || value.Is("auto")) return count;
  return value.Expected(R"("auto", or a whole number from 1 to 1024)");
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

Reader DefaultDevicesInto(std::map<std::string, std::string>& devices) {
  return [&devices](const ConfigValue& table) -> absl::Status {
    ASSIGN_OR_RETURN(const std::vector<ConfigValue> members, table.Members());
    for (const ConfigValue& member : members) {
      const std::optional<std::string> address = CanonicalPciAddress(member.name());
      if (!address && member.name() != "host") {
        return member.Fail(
            R"(expected `host`, or a GPU's PCI address in quotes, as "0000:1a:00.0")");
      }
      ASSIGN_OR_RETURN(devices[address.value_or("host")], member.Text());
    }
    return absl::OkStatus();
  };
}

Schema PolicySchema(TenantPolicy& policy) {
  return WithLimits(policy.limits,
                    {
                        {"devices", Into(policy.devices, ReadDevices)},
                        {"direct", Into(policy.allow_direct, &ConfigValue::Boolean)},
                        {"peers", Into(policy.peers, ReadSubnets)},
                        {"sources", Into(policy.sources, ReadSubnets)},
                        {"traffic_class", ChoiceInto(policy.traffic_class, kMaxTrafficClass)},
                        {"service_level", ChoiceInto(policy.service_level, kMaxServiceLevel)},
                        {"pkey", ChoiceInto(policy.pkey, kMaxPkey)},
                        {"max_name_ttl", Into(policy.max_name_ttl, &ConfigValue::Duration)},
                        {"weight", Into(policy.weight, ReadWeight)},
                    },
                    {{"bandwidth", Into(policy.bandwidth, ReadBandwidth)}});
}

// They wait in `policy.unresolved` until every file has been read.
Reader AccountsInto(Policy& policy, Account::Role role, const std::string& tenant = "") {
  return [&policy, role, tenant](const ConfigValue& list) -> absl::Status {
    std::erase_if(policy.unresolved, [&](const Account& earlier) {
      return earlier.role == role && earlier.tenant == tenant;
    });
    for (const ConfigValue& element : list.Elements()) {
      std::string name = element.Text().value_or("");
      if (std::all_of(name.begin(), name.end(), absl::ascii_isdigit)) {
        // The kernel reserves the largest id.
        ASSIGN_OR_RETURN(const uint64_t id,
                         element.Integer(std::numeric_limits<uint32_t>::max() - 1));
        name = absl::StrCat(id);
      }
      policy.unresolved.push_back({role, tenant, std::move(name), element.where()});
    }
    return absl::OkStatus();
  };
}

absl::Status ReadCgroups(const ConfigValue& list, std::vector<std::string>& patterns) {
  patterns.clear();
  for (const ConfigValue& element : list.Elements()) {
    const std::string text = element.Text().value_or("");
    // People copy a path from /proc/PID/cgroup, or from the file system.
    absl::string_view path = text;
    for (const char* prefix : {"0::", "/sys/fs/cgroup", "/unified/"}) {
      absl::ConsumePrefix(&path, prefix);
    }
    std::string& pattern = patterns.emplace_back();
    for (const absl::string_view part : absl::StrSplit(path, '/', absl::SkipEmpty())) {
      absl::StrAppend(&pattern, "/", part);
    }
    if (pattern.empty() || pattern.find("**") != std::string::npos) {
      return element.Expected(
          R"(a path such as "/system.slice/job-*.scope", where a * stays within one level)");
    }
  }
  return absl::OkStatus();
}

absl::Status ReadTenant(const ConfigValue& table, Policy& policy) {
  if (const absl::Status named = CheckTenantName(table.name()); !named.ok()) {
    return table.Fail(std::string(named.message()));
  }
  const auto earlier = std::find_if(policy.tenants.begin(), policy.tenants.end(),
                                    [&](const auto& rule) { return rule.name == table.name(); });
  TenantRule& rule = earlier != policy.tenants.end()
                         ? *earlier
                         : policy.tenants.emplace_back(
                               TenantRule{.name = table.name(), .policy = policy.defaults});
  Schema schema = PolicySchema(rule.policy);
  schema.insert(schema.begin(),
                {
                    {"users", AccountsInto(policy, Account::Role::kUser, rule.name)},
                    {"groups", AccountsInto(policy, Account::Role::kGroup, rule.name)},
                    {"directory", Into(rule.directory, &ConfigValue::Boolean)},
                    {"cgroups", Into(rule.cgroups, ReadCgroups)},
                    {"keep_names", Into(rule.keep_names, &ConfigValue::Boolean)},
                });
  return table.Read(schema);
}

absl::Status CheckMembers(const ConfigValue& table, const Policy& policy) {
  const TenantRule& rule =
      *std::find_if(policy.tenants.begin(), policy.tenants.end(),
                    [&](const auto& each) { return each.name == table.name(); });
  if (rule.per_job() && rule.directory) {
    return table.Fail("expected `cgroups` or `directory = true`, not both");
  }
  if (rule.keep_names && !rule.per_job()) return table.Fail("`keep_names` needs `cgroups`");
  if (rule.per_job() || rule.directory ||
      std::any_of(policy.unresolved.begin(), policy.unresolved.end(),
                  [&](const Account& account) { return account.tenant == rule.name; })) {
    return absl::OkStatus();
  }
  return table.Fail("nobody is in it; expected `users`, `groups`, `cgroups` or `directory = true`");
}

}  // namespace

absl::Status ReadDevices(const ConfigValue& list, std::vector<std::string>& target) {
  return ReadRestriction(list, target, [&](const ConfigValue& element) -> absl::Status {
    ASSIGN_OR_RETURN(const std::string text, element.Text());
    const std::vector<std::string> names = SplitDevices(text);
    target.insert(target.end(), names.begin(), names.end());
    return names.empty() ? element.Expected("the name of a NIC") : absl::OkStatus();
  });
}

absl::Status ReadSubnets(const ConfigValue& list, std::vector<Subnet>& target) {
  return ReadRestriction(list, target, [&](const ConfigValue& element) {
    const std::string text = element.Text().value_or("");
    for (const absl::string_view part : absl::StrSplit(text, ',')) {
      const auto subnet = Subnet::Parse(std::string(absl::StripAsciiWhitespace(part)));
      if (!subnet) return element.Expected(R"(a subnet such as "10.1.0.0/16" or "fd00::/64")");
      target.push_back(*subnet);
    }
    return absl::OkStatus();
  });
}

absl::Status ReadChoice(const ConfigValue& value, uint32_t most, Choice& target) {
  const auto number = [most](const ConfigValue& each) { return each.Integer(most); };
  const Reader allowed = [&](const ConfigValue& list) {
    return ReadRestriction(list, target.allowed, [&](const ConfigValue& element) {
      return Into(target.allowed.emplace_back(), number)(element);
    });
  };
  if (value.is_table()) {
    return value.Read({{"default", Into(target.preset, number)}, {"allowed", allowed}});
  }
  target.preset.reset();  // So the first that is allowed is the default.
  return allowed(value);
}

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

absl::StatusOr<Config> ReadConfig(const std::vector<ConfigValue>& documents) {
  Config config;
  Policy& policy = config.policy;
  // Tenants start from the defaults, wherever in the files those are.
  std::vector<ConfigValue> tenants;
  const Reader collect = [&](const ConfigValue& table) {
    const absl::StatusOr<std::vector<ConfigValue>> members = table.Members();
    if (!members.ok()) return table.Expected("a table for each tenant, as in [tenants.NAME]");
    tenants.insert(tenants.end(), members->begin(), members->end());
    return absl::OkStatus();
  };
  const Schema schema = {
      {"version", [](const ConfigValue&) { return absl::OkStatus(); }},
      {"daemon", Table({
                     {"devices", Into(config.devices, ReadDevices)},
                     {"default_devices", DefaultDevicesInto(config.default_devices)},
                     {"log_level", Into(config.log_level, ReadSeverity)},
                     {"metrics", Into(config.metrics, ReadListenAddress)},
                     {"reader_groups", AccountsInto(policy, Account::Role::kReaderGroup)},
                     {"ring_threads", Into(config.ring_threads, ReadRingThreads)},
                 })},
      {"host", Table(WithLimits(policy.host, {{"admit_unlisted", Into(policy.admit_unlisted,
                                                                      &ConfigValue::Boolean)}}))},
      {"defaults", Table(PolicySchema(policy.defaults))},
      {"tenants", collect},
  };
  for (const ConfigValue& document : documents) {
    RETURN_IF_ERROR(CheckVersion(document));
    RETURN_IF_ERROR(document.Read(schema));
  }
  for (const ConfigValue& tenant : tenants) RETURN_IF_ERROR(ReadTenant(tenant, policy));
  for (const ConfigValue& tenant : tenants) RETURN_IF_ERROR(CheckMembers(tenant, policy));
  RETURN_IF_ERROR(ResolveNumbers(policy));
  return config;
}

}  // namespace rdmareg
