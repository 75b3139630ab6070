#include "deploy/kubernetes/plugin/daemon_link.h"

#include <algorithm>
#include <set>

#include "daemon/ctl/call.h"
#include "daemon/support/error.h"
#include "daemon/tenant/limits.h"
#include "deploy/kubernetes/plugin/allocation_table.h"
#include "proto/admin.pb.h"

namespace rdmareg::plugin {
namespace {

ctl::Context ContextFor(const std::string& runtime_dir) {
  return {.runtime_dir = runtime_dir, .timeout = absl::Seconds(10)};
}

v1::DeclaredTenant Describe(const TenantRecord& record, const State& state,
                            const GpuHolders& gpus) {
  const ResourceClass& given = *FindClass(state, record.resource());
  v1::DeclaredTenant tenant = given.terms();
  tenant.set_name(record.name());
  const Workload& owner = record.owner();
  for (const auto& [key, value] : {std::pair("class", given.name()),
                                   {"namespace", owner.namespace_()},
                                   {"pod", owner.pod()},
                                   {"container", owner.container()}}) {
    if (!value.empty()) (*tenant.mutable_labels())[key] = value;
  }

  DeviceIds slots;
  for (const Allocation& allocation : state.allocations()) {
    if (allocation.tenant() != record.name()) continue;
    slots.insert(allocation.slots().begin(), allocation.slots().end());
  }
  const uint64_t shares = std::max<uint64_t>(slots.size(), 1);
  const auto scaled = [shares](uint64_t each) {
    return each > kUnlimited / shares ? kUnlimited : each * shares;
  };
  for (auto& [key, limit] : *tenant.mutable_limits()) limit = scaled(limit);
  tenant.set_bandwidth(scaled(tenant.bandwidth()));

  // A namespace's slots change with its pods, and its clients' default NIC should not.
  if (record.scope() != NAMESPACE) {
    std::set<std::string> nics;
    for (const std::string& slot : slots) nics.insert(NicOf(slot));
    tenant.mutable_preferred_devices()->Add(nics.begin(), nics.end());
  } else if (tenant.keep_gpu_names()) {
    const DeviceIds lost = gpus.LostBy(record);
    tenant.mutable_lost_gpus()->Add(lost.begin(), lost.end());
  }
  return tenant;
}

}  // namespace

absl::StatusOr<std::vector<Nic>> ListNics(const std::string& runtime_dir) {
  ASSIGN_OR_RETURN(const auto listing,
                   ctl::Call<v1::DeviceListing>(ContextFor(runtime_dir), "ListDevices",
                                                v1::ListDevicesRequest()));
  std::vector<Nic> nics;
  for (const v1::Device& device : listing.devices()) {
    nics.push_back(
        {.name = device.name(),
         .healthy = device.health() == "healthy" && !device.draining() && !listing.host_draining(),
         .numa_node = device.numa_node()});
  }
  return nics;
}

absl::StatusOr<v1::DeclareResponse> Declare(const std::string& runtime_dir, const State& state,
                                            const GpuHolders& gpus) {
  v1::Declaration declaration;
  declaration.set_version(1);
  for (const TenantRecord& record : state.tenants()) {
    *declaration.add_tenants() = Describe(record, state, gpus);
    if (declaration.tenants().rbegin()->has_fabric()) declaration.set_version(2);
  }
  for (const Allocation& allocation : state.allocations()) {
    v1::DeclaredDirectory& directory = *declaration.add_directories();
    directory.set_id(allocation.directory());
    directory.set_tenant(allocation.tenant());
  }
  return ctl::Call<v1::DeclareResponse>(ContextFor(runtime_dir), "Declare", declaration);
}

}  // namespace rdmareg::plugin
