#include "deploy/kubernetes/plugin/classes.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "daemon/support/error.h"
#include "daemon/tenant/config_schema.h"

namespace rdmareg::plugin {
namespace {

constexpr uint32_t kDefaultSlots = 64;
constexpr uint32_t kMostSlots = 1024;
constexpr size_t kMostNameBytes = 40;  // It is part of a socket's path.

bool IsDnsLabel(absl::string_view text) {
  const auto plain = [](char c) {
    return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-';
  };
  return !text.empty() && text.front() != '-' && text.back() != '-' &&
         std::all_of(text.begin(), text.end(), plain);
}

absl::Status ReadDomain(const ConfigValue& value, std::string& domain) {
  ASSIGN_OR_RETURN(domain, value.Text());
  const std::vector<absl::string_view> labels = absl::StrSplit(domain, '.');
  if (std::all_of(labels.begin(), labels.end(), IsDnsLabel) && !domain.ends_with("kubernetes.io")) {
    return absl::OkStatus();
  }
  return value.Expected(R"(a domain of your own in lower case, such as "example.com")");
}

absl::Status ReadScope(const ConfigValue& value, ResourceClass& target) {
  Scope scope{};
  if (!Scope_Parse(absl::AsciiStrToUpper(value.Text().value_or("")), &scope)) {
    return value.Expected(R"("container", "pod" or "namespace")");
  }
  target.set_scope(scope);
  return absl::OkStatus();
}

absl::Status ReadSlots(const ConfigValue& value, ResourceClass& target) {
  target.set_slots_per_nic(static_cast<uint32_t>(value.Integer(kMostSlots).value_or(0)));
  if (target.slots_per_nic() > 0) return absl::OkStatus();
  return value.Expected(absl::StrFormat("a whole number from 1 to %d", kMostSlots));
}

absl::Status ReadLimits(const ConfigValue& table, v1::DeclaredTenant& terms) {
  ConfigValue::Schema schema;
  for (const Resource resource : kResources) {
    schema.emplace_back(ResourceName(resource), [&, resource](const ConfigValue& value) {
      ASSIGN_OR_RETURN((*terms.mutable_limits())[value.name()], ReadLimit(resource, value));
      return absl::OkStatus();
    });
  }
  schema.emplace_back("bandwidth", [&](const ConfigValue& value) {
    ASSIGN_OR_RETURN(const uint64_t rate, ReadBandwidth(value));
    terms.set_bandwidth(rate);
    return absl::OkStatus();
  });
  return table.Read(schema);
}

absl::Status ReadNics(const ConfigValue& list, v1::DeclaredTenant& terms) {
  if (list.Elements().empty()) return list.Fail(R"(expected at least one NIC, or "any")");
  std::vector<std::string> devices;
  RETURN_IF_ERROR(ReadDevices(list, devices));
  terms.mutable_devices()->Add(devices.begin(), devices.end());
  return absl::OkStatus();
}

using Fabric = v1::DeclaredTenant::Fabric;

// The fields of `fabric` are made only when read, since one that is absent follows the daemon.
ConfigValue::Reader SubnetsInto(v1::DeclaredTenant& terms, Fabric::Subnets* (Fabric::*field)()) {
  return [&terms, field](const ConfigValue& value) {
    std::vector<Subnet> subnets;
    RETURN_IF_ERROR(ReadSubnets(value, subnets));
    Fabric::Subnets& target = *(terms.mutable_fabric()->*field)();
    for (const Subnet& subnet : subnets) target.add_allowed(subnet.ToString());
    return absl::OkStatus();
  };
}

ConfigValue::Reader ChoiceInto(v1::DeclaredTenant& terms, Fabric::Choice* (Fabric::*field)(),
                               uint32_t most) {
  return [&terms, field, most](const ConfigValue& value) {
    Choice choice;
    RETURN_IF_ERROR(ReadChoice(value, most, choice));
    Fabric::Choice& target = *(terms.mutable_fabric()->*field)();
    if (choice.preset) target.set_preset(*choice.preset);
    target.mutable_allowed()->Add(choice.allowed.begin(), choice.allowed.end());
    return absl::OkStatus();
  };
}

absl::Status ReadClass(const ConfigValue& table, ResourceClass& target) {
  if (!IsDnsLabel(table.name()) || table.name().size() > kMostNameBytes) {
    return table.Fail(absl::StrFormat(
        "expected a name of at most %d lower-case letters, digits and inner '-'", kMostNameBytes));
  }
  target.set_name(table.name());
  v1::DeclaredTenant& terms = *target.mutable_terms();
  RETURN_IF_ERROR(table.Read({
      {"scope", [&](const ConfigValue& value) { return ReadScope(value, target); }},
      {"slots_per_nic", [&](const ConfigValue& value) { return ReadSlots(value, target); }},
      {"limits", [&](const ConfigValue& value) { return ReadLimits(value, terms); }},
      {"devices", [&](const ConfigValue& value) { return ReadNics(value, terms); }},
      {"peers", SubnetsInto(terms, &Fabric::mutable_peers)},
      {"sources", SubnetsInto(terms, &Fabric::mutable_sources)},
      {"traffic_class", ChoiceInto(terms, &Fabric::mutable_traffic_class, kMaxTrafficClass)},
      {"service_level", ChoiceInto(terms, &Fabric::mutable_service_level, kMaxServiceLevel)},
      {"pkey", ChoiceInto(terms, &Fabric::mutable_pkey, kMaxPkey)},
      {"weight",
       [&](const ConfigValue& value) {
         ASSIGN_OR_RETURN(const uint32_t weight, ReadWeight(value));
         terms.set_weight(weight);
         return absl::OkStatus();
       }},
      {"max_name_ttl",
       [&](const ConfigValue& value) {
         ASSIGN_OR_RETURN(const absl::Duration ttl, value.Duration());
         terms.set_max_name_ttl_seconds(absl::ToInt64Seconds(absl::Ceil(ttl, absl::Seconds(1))));
         return absl::OkStatus();
       }},
      {"keep_gpu_names",
       [&](const ConfigValue& value) {
         ASSIGN_OR_RETURN(const bool keep, value.Boolean());
         terms.set_keep_gpu_names(keep);
         return absl::OkStatus();
       }},
  }));
  if (!terms.keep_gpu_names() || target.scope() == NAMESPACE) return absl::OkStatus();
  return table.Fail(
      R"(only a namespace's tenant outlives a pod; keep_gpu_names needs scope = "namespace")");
}

}  // namespace

absl::StatusOr<Classes> ParseClasses(std::string_view text, const std::string& file) {
  ASSIGN_OR_RETURN(const toml::table parsed, ParseToml(text, file));
  const ConfigValue document(parsed);
  RETURN_IF_ERROR(CheckVersion(document));

  std::string domain = "rdmareg.io";
  Classes classes;
  RETURN_IF_ERROR(document.Read({
      {"version", [](const ConfigValue&) { return absl::OkStatus(); }},
      {"domain", [&](const ConfigValue& value) { return ReadDomain(value, domain); }},
      {"classes",
       [&](const ConfigValue& value) {
         ASSIGN_OR_RETURN(const std::vector<ConfigValue> tables, value.Members());
         for (const ConfigValue& table : tables) {
           RETURN_IF_ERROR(ReadClass(table, classes.emplace_back()));
         }
         return absl::OkStatus();
       }},
  }));

  if (classes.empty()) classes.emplace_back().set_name("default");
  for (ResourceClass& each : classes) {
    each.set_resource(domain + "/" + each.name());
    if (each.slots_per_nic() == 0) each.set_slots_per_nic(kDefaultSlots);
  }
  return classes;
}

}  // namespace rdmareg::plugin
