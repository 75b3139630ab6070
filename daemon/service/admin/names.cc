#include "daemon/service/admin/names.h"

#include <algorithm>

#include "daemon/support/error.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

const char* StateOf(const NameInfo& name) {
  if (!name.committed) return "draft";
  return name.holds > 0 ? "open" : "idle";
}

v1::NameInfo Describe(const Tenant& tenant, const NameInfo& name) {
  v1::NameInfo info;
  info.set_tenant(tenant.name());
  info.set_name(name.terms.name);
  info.set_version(name.terms.version);
  info.set_state(StateOf(name));
  for (const PartTerms& part : name.parts) {
    v1::NameInfo::Part& added = *info.add_parts();
    added.set_kind(part.host() ? "host" : part.ipc() ? "ipc" : "gpu");
    added.set_gpu(part.gpu);
    added.set_bytes(part.length);
    info.set_bytes(info.bytes() + part.length);
  }
  for (const std::string& device : name.devices) info.add_devices(device);
  for (const uint64_t id : name.endpoints) info.add_endpoints(id);
  info.set_leases(name.holds);
  info.set_age_seconds(absl::ToInt64Seconds(AgeOf(name.terms.version)));
  info.set_ttl_seconds(absl::ToInt64Seconds(name.terms.ttl));
  info.set_expires_in_seconds(absl::ToInt64Seconds(name.expires_in));
  info.set_stored(name.stored);
  return info;
}

}  // namespace

void ListNames(Host& host, const v1::Filter& filter, Emit<v1::NameInfo> emit) {
  for (const auto& state : host.tenants.All()) {
    if (!filter.tenant().empty() && filter.tenant() != state->tenant->name()) continue;
    for (const NameInfo& name : state->names->List()) {
      if (name.terms.name.find(filter.label()) == std::string::npos) continue;
      if (filter.device().empty() ||
          std::count(name.devices.begin(), name.devices.end(), filter.device()) > 0) {
        emit(Describe(*state->tenant, name));
      }
    }
  }
}

absl::StatusOr<v1::RemoveResponse> RemoveName(Host& host, const v1::RemoveRequest& request) {
  v1::RemoveResponse response;
  const auto chosen = [&](const NameInfo& name) {
    if (name.terms.name != request.name()) return false;
    response.set_leases(response.leases() + name.holds);
    return true;
  };
  const std::shared_ptr<TenantState> state = host.tenants.Find(request.tenant());
  if (!state ||
      state->names->RemoveIf(chosen, Error(Reason::kNotFound, "the operator removed it")) == 0) {
    return Error(Reason::kNotFound, "tenant %s has no name %s; see `rdmaregctl names`",
                 request.tenant(), request.name());
  }
  const LogField fields[] = {{"event", "operator"},
                             {"action", "remove"},
                             {"tenant", request.tenant()},
                             {"name", request.name()}};
  LogAudit(fields);
  return response;
}

}  // namespace rdmareg
