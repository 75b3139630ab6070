#include "daemon/admin/declarations.h"

#include <google/protobuf/util/message_differencer.h>
#include <unistd.h>

#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "base/printable.h"
#include "daemon/rpc/socket_directories.h"
#include "daemon/session/client.h"
#include "daemon/session/host.h"
#include "daemon/support/error.h"
#include "daemon/support/file.h"
#include "daemon/support/log.h"
#include "daemon/tenant/config.h"

namespace rdmareg {
namespace {

constexpr uint32_t kVersion = 2;
constexpr size_t kMaxNameBytes = 512;

// No tenant of the configuration has a ':' in its name.
bool IsDeclared(const std::string& tenant) {
  return absl::StrContains(tenant, ':') && !tenant.starts_with("uid:");
}

using Fabric = v1::DeclaredTenant::Fabric;

absl::Status Read(const Fabric::Subnets& given, std::vector<Subnet>& subnets) {
  subnets.clear();
  for (const std::string& text : given.allowed()) {
    const std::optional<Subnet> subnet = Subnet::Parse(text);
    if (!subnet) return Error(Reason::kInvalid, "expected a subnet, not %s", text);
    subnets.push_back(*subnet);
  }
  return absl::OkStatus();
}

absl::Status Read(const Fabric::Choice& given, uint32_t most, Choice& choice) {
  choice = {.allowed = {given.allowed().begin(), given.allowed().end()}};
  if (given.has_preset()) choice.preset = given.preset();
  const auto fits = [most](uint32_t value) { return value <= most; };
  if (fits(given.preset()) && absl::c_all_of(choice.allowed, fits)) return absl::OkStatus();
  return Error(Reason::kInvalid, "expected numbers from 0 to %d", most);
}

absl::Status Read(const Fabric& fabric, TenantPolicy& policy) {
  absl::Status result;
  if (fabric.has_peers()) result.Update(Read(fabric.peers(), policy.peers));
  if (fabric.has_sources()) result.Update(Read(fabric.sources(), policy.sources));
  if (fabric.has_traffic_class()) {
    result.Update(Read(fabric.traffic_class(), kMaxTrafficClass, policy.traffic_class));
  }
  if (fabric.has_service_level()) {
    result.Update(Read(fabric.service_level(), kMaxServiceLevel, policy.service_level));
  }
  if (fabric.has_pkey()) result.Update(Read(fabric.pkey(), kMaxPkey, policy.pkey));
  return result;
}

absl::Status CheckTenant(const v1::DeclaredTenant& tenant) {
  const std::string& name = tenant.name();
  if (!IsDeclared(name) || name.size() > kMaxNameBytes || Printable(name) != name) {
    return Error(Reason::kInvalid,
                 "cannot declare tenant %s; expected at most %d bytes of plain text that hold a "
                 "':' and do not start with \"uid:\"",
                 name, kMaxNameBytes);
  }
  for (const auto& [key, limit] : tenant.limits()) {
    if (absl::c_linear_search(kResourceNames, key)) continue;
    return Error(Reason::kUnsupported, "this daemon has no limit %s; remove it, or upgrade", key);
  }
  TenantPolicy trial;
  return WithContext(Read(tenant.fabric(), trial), "cannot declare tenant " + name);
}

void Amend(const v1::DeclaredTenant& tenant, TenantPolicy& policy) {
  for (const Resource resource : kResources) {
    const auto limit = tenant.limits().find(ResourceName(resource));
    if (limit != tenant.limits().end()) policy.limits[resource] = limit->second;
  }
  if (tenant.weight() != 0) policy.weight = std::min(tenant.weight(), kMaxWeight);
  if (tenant.bandwidth() != 0) policy.bandwidth = tenant.bandwidth();
  if (!tenant.devices().empty())
    policy.devices = {tenant.devices().begin(), tenant.devices().end()};
  policy.preferred_devices = {tenant.preferred_devices().begin(), tenant.preferred_devices().end()};
  if (tenant.has_max_name_ttl_seconds()) {
    policy.max_name_ttl =
        absl::Seconds(std::min<uint64_t>(tenant.max_name_ttl_seconds(), INT64_MAX));
  }
  Read(tenant.fabric(), policy).IgnoreError();  // CheckTenant has passed it.
  for (const auto& [key, value] : tenant.labels()) policy.labels[key] = value;
}

// Whether a name has to go now that the container that made it has.
bool EndsWithCreator(const NameInfo& name, const v1::DeclaredTenant& tenant) {
  return absl::c_any_of(name.parts, [&](const PartTerms& part) {
    const auto is_ours = [&](const std::string& gpu) {
      return absl::EqualsIgnoreCase(gpu, part.gpu) || absl::EqualsIgnoreCase(gpu, part.pci_address);
    };
    return !part.host() &&
           (!tenant.keep_gpu_names() || absl::c_any_of(tenant.lost_gpus(), is_ours));
  });
}

}  // namespace

void Declarations::Restore() {
  if (access(path_.c_str(), F_OK) != 0) return;
  absl::MutexLock lock(&mu_);
  const auto restore = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    ASSIGN_OR_RETURN(const std::string saved, ReadFile(path_));
    v1::Declaration declaration;
    if (!declaration.ParseFromString(saved)) return Error(Reason::kInvalid, "it is damaged");
    RETURN_IF_ERROR(Check(declaration));
    return Apply(declaration);
  };
  if (const absl::Status restored = restore(); !restored.ok()) {
    Log(Severity::kWarning, "cannot apply %s: %s; containers wait until it is declared again",
        path_, restored.message());
  }
}

absl::StatusOr<v1::DeclareResponse> Declarations::Declare(const v1::Declaration& declaration) {
  absl::MutexLock lock(&mu_);
  if (google::protobuf::util::MessageDifferencer::Equals(declaration, applied_) &&
      applied_.version() != 0) {
    return Sweep(declaration);
  }
  RETURN_IF_ERROR(Check(declaration));
  RETURN_IF_ERROR(ReplaceFile(path_, declaration.SerializeAsString()));
  const absl::Status applied =
      host_.loop.Call([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return Apply(declaration); });
  applied_ = applied.ok() ? declaration : v1::Declaration();
  v1::DeclareResponse response = Sweep(declaration);
  RETURN_IF_ERROR(applied);
  return response;
}

absl::Status Declarations::Check(const v1::Declaration& declaration) const {
  if (declaration.version() == 0 || declaration.version() > kVersion) {
    return Error(
        Reason::kVersion,
        "the declaration has version %d and this daemon takes 1 to %d; upgrade the older side",
        declaration.version(), kVersion);
  }
  std::set<std::string> names;
  for (const v1::DeclaredTenant& tenant : declaration.tenants()) {
    RETURN_IF_ERROR(CheckTenant(tenant));
    if (names.insert(tenant.name()).second) continue;
    return Error(Reason::kInvalid, "tenant %s is declared twice", tenant.name());
  }
  std::set<std::string> ids;
  for (const v1::DeclaredDirectory& directory : declaration.directories()) {
    const std::string& id = directory.id();
    if (const absl::Status plain = CheckTenantName(id); !plain.ok()) {
      return WithContext(plain, "cannot make directory " + id);
    }
    if (!ids.insert(id).second)
      return Error(Reason::kInvalid, "directory %s is declared twice", id);
    if (!directory.tenant().empty() && !names.contains(directory.tenant())) {
      return Error(Reason::kInvalid, "directory %s is for tenant %s; declare that too", id,
                   directory.tenant());
    }
    const auto open = directories_.find(id);
    if (open != directories_.end() && !open->second.empty() && open->second != directory.tenant()) {
      return Error(Reason::kInvalid, "directory %s belongs to tenant %s; declare a new one", id,
                   open->second);
    }
  }
  return absl::OkStatus();
}

absl::Status Declarations::Apply(const v1::Declaration& declaration) {
  for (const v1::DeclaredTenant& tenant : declaration.tenants()) {
    host_.tenants.Declare(tenant.name(), [tenant](TenantPolicy& policy) { Amend(tenant, policy); });
  }
  absl::Status result;
  std::map<std::string, std::string> obsolete = directories_;
  for (const v1::DeclaredDirectory& directory : declaration.directories()) {
    obsolete.erase(directory.id());
    result.Update(Open(directory));
  }
  for (const auto& [id, tenant] : obsolete) {
    sockets_.Close(id);
    directories_.erase(id);
  }
  return result;
}

absl::Status Declarations::Open(const v1::DeclaredDirectory& directory) {
  if (!directories_.contains(directory.id())) RETURN_IF_ERROR(sockets_.Open(directory.id()));
  std::string& bound = directories_[directory.id()];
  if (bound == directory.tenant()) return absl::OkStatus();
  RETURN_IF_ERROR(sockets_.Bind(directory.id(), directory.tenant()));
  bound = directory.tenant();
  return absl::OkStatus();
}

// Every call sweeps, which also catches a handshake or a commit that was under way at the last one.
v1::DeclareResponse Declarations::Sweep(const v1::Declaration& declaration) {
  std::set<std::string> busy;
  for (const auto& client : host_.clients.All()) {
    if (!IsDeclared(client->tenant().name())) continue;
    if (directories_.contains(client->directory())) {
      busy.insert(client->directory());
    } else {
      client->Disconnect(Error(Reason::kRevoked, "this client's container has been removed"));
    }
  }

  v1::DeclareResponse response;
  response.mutable_directories_with_clients()->Add(busy.begin(), busy.end());
  std::set<std::string> former;
  for (const auto& state : host_.tenants.All()) {
    const std::string& name = state->tenant->name();
    if (!IsDeclared(name)) continue;
    const auto tenant = absl::c_find_if(declaration.tenants(),
                                        [&](const auto& each) { return each.name() == name; });
    const bool wanted = tenant != declaration.tenants().end();
    SweepNames(state, wanted ? &*tenant : nullptr);
    if (!wanted) {
      former.insert(name);
    } else if (state->names->size() > 0) {
      response.add_tenants_with_names(name);
    }
  }
  for (const std::string& name : former) host_.tenants.Withdraw(name);
  std::erase_if(removals_, [](const auto& entry) { return entry.second.expired(); });
  return response;
}

void Declarations::SweepNames(const std::shared_ptr<TenantState>& state,
                              const v1::DeclaredTenant* tenant) {
  // If the driver hangs, one task for each call would pile up behind it.
  auto& removal = removals_[state->tenant->name()];
  if (!removal.expired()) return;

  const auto doomed = std::make_shared<std::set<VersionId>>();
  for (const NameInfo& name : state->names->List()) {
    const bool orphaned = !directories_.contains(name.terms.origin);
    if (tenant == nullptr || (orphaned && EndsWithCreator(name, *tenant))) {
      doomed->insert(name.terms.version);
    }
  }
  if (doomed->empty()) return;
  removal = doomed;
  const absl::Status why =
      MakeError(Reason::kNotFound, tenant != nullptr && tenant->keep_gpu_names()
                                       ? "its GPU was given to another tenant"
                                       : "it went with the pod that made it");
  state->tenant->workers().PostRelease([state, doomed, why] {
    state->names->RemoveIf(
        [&](const NameInfo& name) { return doomed->contains(name.terms.version); }, why);
  });
}

}  // namespace rdmareg
