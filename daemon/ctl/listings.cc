// rdmaregctl tenants, clients, regions and endpoints: who pins what.
#include <memory>

#include "daemon/ctl/call.h"
#include "daemon/ctl/command.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/table.h"
#include "daemon/support/units.h"
#include "proto/admin.pb.h"

namespace rdmareg::ctl {
namespace {

struct Selection {
  v1::Filter ToFilter() const {
    v1::Filter filter;
    filter.set_tenant(tenant);
    filter.set_device(device);
    filter.set_client(client);
    filter.set_pid(pid);
    filter.set_label(label);
    return filter;
  }

  std::string tenant;
  std::string device;
  uint64_t client = 0;
  uint32_t pid = 0;
  std::string label;
  bool quotas = false;
};

std::string UnlessZero(uint64_t id) { return id == 0 ? "" : absl::StrCat(id); }

std::string RenderTenants(const v1::TenantListing& listing) {
  Table table({"TENANT", "STATE", ">CLIENTS", ">REGIONS", ">LEASES", ">ENDPOINTS", ">BYTES",
               ">LIMIT", ">REFUSALS"});
  for (const v1::TenantInfo& tenant : listing.tenants()) {
    std::string limit;
    for (const v1::Usage& usage : tenant.usage()) {
      if (usage.resource() == "bytes") limit = FormatAmount("bytes", usage.limit());
    }
    table.Add(tenant.name(), tenant.draining() ? "draining" : "active", tenant.clients(),
              tenant.regions(), tenant.leases(), tenant.endpoints(), FormatSize(tenant.bytes()),
              limit, tenant.counters().refusals());
  }
  return table.ToString();
}

std::string RenderQuotas(const v1::TenantListing& listing) {
  Table table({"TENANT", "QUOTA", ">USED", ">LIMIT"});
  for (const v1::TenantInfo& tenant : listing.tenants()) {
    for (const v1::Usage& usage : tenant.usage()) {
      table.Add(tenant.name(), usage.resource(), FormatAmount(usage.resource(), usage.used()),
                FormatAmount(usage.resource(), usage.limit()));
    }
  }
  return table.ToString();
}

std::string RenderClients(const v1::ClientListing& listing) {
  Table table({">CLIENT", "TENANT", "MODE", ">LEASES", ">REGIONS", ">SIZE", ">ENDPOINTS", ">AGE",
               ">UID", ">PID", "COMMAND"});
  for (const v1::ClientInfo& client : listing.clients()) {
    table.Add(client.id(), client.tenant(), client.direct() ? "direct" : "brokered",
              client.leases(), client.regions(), FormatSize(client.bytes()), client.endpoints(),
              FormatAge(client.age_seconds()), client.uid(), UnlessZero(client.pid()),
              client.command());
  }
  return table.ToString();
}

// A row for each holder, so that each row makes sense to grep.
std::string RenderRegions(const v1::RegionListing& listing) {
  Table table({">REGION", "TENANT", "DEVICE", "KIND", "STATE", "ACCESS", ">SIZE", ">AGE", ">CLIENT",
               ">PID", "COMMAND", "LABEL"});
  for (const v1::RegionInfo& region : listing.regions()) {
    const auto add = [&](const v1::RegionInfo::Holder& holder) {
      table.Add(region.id(), region.tenant(), region.device(), region.kind(), region.state(),
                region.access(), FormatSize(region.bytes()), FormatAge(region.age_seconds()),
                UnlessZero(holder.client()), UnlessZero(holder.pid()), holder.command(),
                holder.label());
    };
    for (const v1::RegionInfo::Holder& holder : region.holders()) add(holder);
    if (region.holders().empty()) add({});
  }
  return table.ToString();
}

std::string RenderEndpoints(const v1::EndpointListing& listing) {
  Table table({">ENDPOINT", "TENANT", "DEVICE", ">QP", "STATE", "PEER", ">PEER QP", ">AGE",
               ">CLIENT", ">PID", "COMMAND", "LABEL"});
  for (const v1::EndpointInfo& endpoint : listing.endpoints()) {
    table.Add(endpoint.id(), endpoint.tenant(), endpoint.device(), endpoint.qp_number(),
              endpoint.state(), endpoint.peer(), UnlessZero(endpoint.peer_qp_number()),
              FormatAge(endpoint.age_seconds()), endpoint.client(), UnlessZero(endpoint.pid()),
              endpoint.command(), endpoint.label());
  }
  return table.ToString();
}

}  // namespace

void AddListings(Command root) {
  const auto selection = std::make_shared<Selection>();
  const auto list = [selection]<typename Listing>(const char* method,
                                                  std::string (*render)(const Listing&)) {
    return [=](const Context& context) {
      return Show(context, Call<Listing>(context, method, selection->ToFilter()), render);
    };
  };

  Command tenants =
      root.Add("tenants", "List tenants with their use and quotas", [=](const Context& context) {
        return list("ListTenants", selection->quotas ? RenderQuotas : RenderTenants)(context);
      });
  Command clients =
      root.Add("clients", "List connected processes", list("ListClients", RenderClients));
  Command regions = root.Add("regions", "List registrations and who holds them",
                             list("ListRegions", RenderRegions));
  Command endpoints = root.Add("endpoints", "List queue pairs and their peers",
                               list("ListEndpoints", RenderEndpoints));

  tenants.Flag("--quotas", selection->quotas, "Show every quota");
  for (Command command : {tenants, clients, regions, endpoints}) {
    command.Option("--tenant", selection->tenant, "Only this tenant");
  }
  for (Command command : {clients, regions, endpoints}) {
    command.Option("--client", selection->client, "Only this client")
        .Option("--pid", selection->pid, "Only this process");
  }
  for (Command command : {regions, endpoints}) {
    command.Option("--device", selection->device, "Only this device")
        .Option("--label", selection->label, "Only those whose label contains this text");
  }
}

}  // namespace rdmareg::ctl
