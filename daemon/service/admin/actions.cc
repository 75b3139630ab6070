#include "daemon/service/admin/actions.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "daemon/service/admin/inventory.h"
#include "daemon/service/revoke.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

absl::Status Unknown(const char* noun, const absl::AlphaNum& name) {
  return Error(Reason::kNotFound, "there is no %s %s; see `rdmaregctl %ss`", noun, name.Piece(),
               noun);
}

absl::Status NoTarget() {
  return Error(Reason::kInvalid, "the request has no target that this daemon knows; name one");
}

// Unlike what tenants cause, an operator's actions are all recorded.
void Audit(const char* action, const char* noun, const absl::AlphaNum& name) {
  const LogField fields[] = {{"event", "operator"}, {"action", action}, {noun, absl::StrCat(name)}};
  LogAudit(fields);
}

v1::RevokeResponse Revoked(uint64_t regions, uint64_t clients) {
  v1::RevokeResponse response;
  response.set_regions(regions);
  response.set_clients(clients);
  return response;
}

absl::StatusOr<v1::RevokeResponse> EndRegion(Host& host, RegionId id, absl::Time deadline) {
  for (const auto& state : host.tenants.All()) {
    const std::vector<RegionCache::Listing> regions = state->regions->ListRegions();
    if (std::none_of(regions.begin(), regions.end(),
                     [id](const auto& listing) { return listing.region->id() == id; })) {
      continue;
    }
    Audit("revoke", "region", id);
    RETURN_IF_ERROR(state->regions->Revoke(
        {&id, 1}, absl::StrCat("the operator revoked region ", id), deadline));
    return Revoked(1, 0);
  }
  return Unknown("region", id);
}

absl::StatusOr<v1::RevokeResponse> EndClient(Host& host, uint64_t id, absl::Time deadline) {
  for (const auto& client : host.clients.All()) {
    if (client->id() != id) continue;
    v1::Filter filter;
    filter.set_tenant(client->tenant().name());
    filter.set_client(id);
    uint64_t regions = 0;
    ListClients(host, filter, [&](const v1::ClientInfo& info) { regions = info.regions(); });
    Audit("revoke", "client", id);
    RETURN_IF_ERROR(RevokeClient(*client, deadline));
    return Revoked(regions, 1);
  }
  return Unknown("client", id);
}

absl::StatusOr<v1::RevokeResponse> EndTenant(Host& host, const std::string& name,
                                             absl::Time deadline) {
  const std::shared_ptr<TenantState> state = host.tenants.Find(name);
  if (!state) return Unknown("tenant", name);
  v1::Filter filter;
  filter.set_tenant(name);
  v1::RevokeResponse response;
  ListTenants(host, filter, [&](const v1::TenantInfo& info) {
    response = Revoked(info.regions(), info.clients());
  });
  Audit("revoke", "tenant", name);
  RETURN_IF_ERROR(RevokeTenant(host, *state, deadline));
  return response;
}

// A user can be kept out before it has ever connected.
bool NamesUser(absl::string_view tenant) {
  uid_t uid = 0;
  return absl::ConsumePrefix(&tenant, "uid:") && absl::SimpleAtoi(tenant, &uid) &&
         tenant == absl::StrCat(uid);
}

bool IsKnownDevice(const Host& host, const std::string& name) {
  const DeviceList devices = host.devices.devices();
  return host.drained.Contains(name) ||
         std::any_of(devices.begin(), devices.end(),
                     [&](const auto& device) { return device->name() == name; });
}

}  // namespace

absl::StatusOr<v1::RevokeResponse> Revoke(Host& host, const v1::RevokeRequest& request,
                                          absl::Time deadline) {
  if (request.has_region()) return EndRegion(host, request.region(), deadline);
  if (request.has_client()) return EndClient(host, request.client(), deadline);
  if (request.has_tenant()) return EndTenant(host, request.tenant(), deadline);
  return NoTarget();
}

absl::StatusOr<v1::DrainResponse> Drain(Host& host, const v1::DrainRequest& request) {
  const char* const action = request.undo() ? "undrain" : "drain";
  if (request.has_device()) {
    if (!IsKnownDevice(host, request.device())) return Unknown("device", request.device());
    host.drained.Set(request.device(), !request.undo());
    Audit(action, "device", request.device());
  } else if (request.has_tenant()) {
    const std::string& name = request.tenant();
    const auto state = NamesUser(name) ? host.tenants.FindOrAdd(name) : host.tenants.Find(name);
    if (!state) return Unknown("tenant", name);
    state->tenant->set_draining(!request.undo());
    Audit(action, "tenant", name);
  } else {
    return NoTarget();
  }

  v1::Filter filter;
  filter.set_tenant(request.tenant());
  v1::DrainResponse left;
  ListTenants(host, filter, [&](const v1::TenantInfo& tenant) {
    for (const v1::TenantInfo::OnDevice& use : tenant.devices()) {
      if (request.has_device() && use.device() != request.device()) continue;
      left.set_regions(left.regions() + use.regions());
      left.set_endpoints(left.endpoints() + use.endpoints());
    }
  });
  return left;
}

}  // namespace rdmareg
