#include "daemon/admin/actions.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "daemon/admin/inventory.h"
#include "daemon/session/client.h"
#include "daemon/session/host.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

void DisconnectRevoked(Client& client, const std::string& why) {
  AuditLog& audit = client.tenant().audit();
  if (audit.Admit(AuditLog::Event::kRevocation)) {
    audit.Write(AuditLog::Event::kRevocation, {{"client", std::to_string(client.id())},
                                               {"pid", std::to_string(client.peer().pid)}});
  }
  client.Disconnect(MakeError(Reason::kRevoked, why));
}

// Disconnects the client and ends its regions, for all who share them. Like RevokeTenant, it does
// not depend on the tenant's workers, which may all be stuck.
absl::Status RevokeClient(Client& client, absl::Time deadline) {
  const std::string why = absl::StrFormat("the operator revoked client %d", client.id());
  std::set<RegionId> held;
  for (const auto& lease : client.state().regions->ListLeases()) {
    if (lease->owner().client != client.id()) continue;
    for (const auto& region : lease->regions()) held.insert(region->id());
  }
  DisconnectRevoked(client, why);
  absl::Status result =
      client.state().regions->Revoke(std::vector(held.begin(), held.end()), why, deadline);
  if (result.ok()) client.Teardown();
  return result;
}

// The tenant may connect again, unless it is draining.
absl::Status RevokeTenant(Host& host, TenantState& state, absl::Time deadline) {
  const std::string why = absl::StrFormat("the operator revoked tenant %s", state.tenant->name());
  state.was_revoked = true;
  std::vector<std::shared_ptr<Client>> clients = host.clients.All();
  std::erase_if(clients, [&](const auto& client) { return &client->state() != &state; });
  for (const auto& client : clients) DisconnectRevoked(*client, why);

  std::vector<RegionId> all;
  for (const RegionCache::Listing& listing : state.regions->ListRegions()) {
    all.push_back(listing.region->id());
  }
  RETURN_IF_ERROR(state.regions->Revoke(all, why, deadline));
  for (const auto& client : clients) client->Teardown();
  return absl::OkStatus();
}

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
  } else if (request.host()) {
    host.draining = !request.undo();
    Audit(action, "host", "all");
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
