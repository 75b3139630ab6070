#include "daemon/admin/figures.h"

#include <utility>

#include "absl/time/clock.h"

namespace rdmareg {
namespace {

void Fill(const PortCounters& from, v1::PortInfo::Counters& to) {
  to.set_sent_bytes(from.sent_bytes);
  to.set_received_bytes(from.received_bytes);
  to.set_sent_packets(from.sent_packets);
  to.set_received_packets(from.received_packets);
  to.set_errors(from.errors);
  to.set_retransmissions(from.retransmissions);
  to.set_not_ready(from.not_ready);
  to.set_congestion(from.congestion);
  to.set_transmit_wait(from.transmit_wait);
}

bool MayUse(Host& host, const std::string& tenant, const std::string& device) {
  if (tenant.empty()) return true;
  const std::shared_ptr<TenantState> state = host.tenants.Find(tenant);
  return state != nullptr && state->tenant->policy()->AllowsDevice(device);
}

}  // namespace

void ListPorts(Host& host, const std::string& tenant, Emit<v1::PortInfo> emit) {
  std::map<TenantStats::PortName, v1::PortInfo> ports;
  for (const auto& state : host.tenants.All()) {
    if (!tenant.empty() && tenant != state->tenant->name()) continue;
    for (const auto& [name, traffic] : state->tenant->stats().ports()) {
      v1::PortInfo::Use& use = *ports[name].add_tenants();
      use.set_tenant(state->tenant->name());
      use.set_posted_bytes(traffic->posted_bytes);
      use.set_peer_packets(traffic->peer_packets);
      use.set_peer_bytes(traffic->peer_bytes);
    }
  }
  for (const auto& device : host.devices.devices()) {
    const Health health = device->health();
    if (health == Health::kDegraded || health == Health::kFailed ||
        !MayUse(host, tenant, device->name())) {
      continue;
    }
    for (const Port& port : device->ports()) {
      v1::PortInfo& info = ports[{device->name(), port.number}];
      info.set_device(device->name());
      info.set_port(port.number);
      info.set_active(port.active);
      info.set_speed_mbps(port.speed_mbps);
      Fill(device->ReadCounters(port), *info.mutable_counters());
      emit(std::move(info));
    }
  }
}

v1::Figures GetFigures(Host& host, const std::string& tenant) {
  v1::Figures figures;
  v1::Filter filter;
  filter.set_tenant(tenant);
  ListTenants(host, filter, [&](v1::TenantInfo info) { *figures.add_tenants() = std::move(info); });
  figures.set_unix_microseconds(absl::ToUnixMicros(absl::Now()));
  ListPorts(host, tenant, [&](v1::PortInfo info) { *figures.add_ports() = std::move(info); });
  ListClients(host, filter, [&](v1::ClientInfo info) { *figures.add_clients() = std::move(info); });
  ListEndpoints(host, filter, [&](v1::EndpointInfo info) {
    if (!info.failure().empty()) *figures.add_failed_endpoints() = std::move(info);
  });
  const v1::DeviceListing listing = ListDevices(host);
  for (const v1::Device& device : listing.devices()) {
    if (MayUse(host, tenant, device.name())) *figures.add_devices() = device;
  }
  if (tenant.empty()) *figures.mutable_status() = DescribeHost(host);
  return figures;
}

}  // namespace rdmareg
