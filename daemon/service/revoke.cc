#include "daemon/service/revoke.h"

#include <set>
#include <vector>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

void Expel(Client& client, const std::string& why) {
  AuditLog& audit = client.tenant().audit();
  if (audit.Admit(AuditLog::Event::kRevocation)) {
    audit.Write(AuditLog::Event::kRevocation, {{"client", std::to_string(client.id())},
                                               {"pid", std::to_string(client.peer().pid)}});
  }
  client.Disconnect(MakeError(Reason::kRevoked, why));
}

}  // namespace

absl::Status RevokeClient(Client& client, absl::Time deadline) {
  const std::string why = absl::StrFormat("the operator revoked client %d", client.id());
  std::set<RegionId> held;
  for (const auto& lease : client.state().regions->ListLeases()) {
    if (lease->owner().client != client.id()) continue;
    for (const auto& region : lease->regions()) held.insert(region->id());
  }
  Expel(client, why);
  absl::Status result =
      client.state().regions->Revoke(std::vector(held.begin(), held.end()), why, deadline);
  if (result.ok()) client.Teardown();
  return result;
}

absl::Status RevokeTenant(Host& host, TenantState& state, absl::Time deadline) {
  const std::string why = absl::StrFormat("the operator revoked tenant %s", state.tenant->name());
  std::vector<std::shared_ptr<Client>> clients = host.clients.All();
  std::erase_if(clients, [&](const auto& client) { return &client->state() != &state; });
  for (const auto& client : clients) Expel(*client, why);

  std::vector<RegionId> all;
  for (const RegionCache::Listing& listing : state.regions->ListRegions()) {
    all.push_back(listing.region->id());
  }
  RETURN_IF_ERROR(state.regions->Revoke(all, why, deadline));
  for (const auto& client : clients) client->Teardown();
  return absl::OkStatus();
}

}  // namespace rdmareg
