#include "daemon/session/device_choice.h"

#include <algorithm>
#include <utility>

#include "daemon/device/route.h"
#include "daemon/session/host.h"
#include "daemon/support/error.h"

namespace rdmareg {
namespace {

absl::Status CheckOpen(const Client& client, const Device& device) {
  if (client.tenant().draining()) {
    return Error(Reason::kDraining, "the operator is draining tenant %s; try again afterwards",
                 client.tenant().name());
  }
  // An operator drains a NIC in order to mend it, and must be able to test the result.
  if (client.host().drained.Contains(device.name()) && client.tenant().name() != kOperatorTenant) {
    return Error(Reason::kDraining, "the operator is draining %s; use another device, or wait",
                 device.name());
  }
  return device.CheckAlive();
}

}  // namespace

DeviceList AllowedDevices(Client& client, const std::string& near) {
  Host& host = client.host();
  const std::shared_ptr<const TenantPolicy> policy = client.tenant().policy();
  DeviceList devices = host.devices.devices();
  std::erase_if(devices, [&](const auto& device) { return !policy->AllowsDevice(device->name()); });
  if (devices.size() < 2) return devices;

  std::stable_partition(devices.begin(), devices.end(), [&](const auto& device) {
    const std::vector<std::string>& preferred = policy->preferred_devices;
    return std::count(preferred.begin(), preferred.end(), device->name()) > 0;
  });
  devices = host.topology.Nearest(near, std::move(devices), client.numa_node());
  // A degraded device keeps its place: one slow call should not scatter a client's keys over NICs.
  std::stable_partition(devices.begin(), devices.end(), [&](const auto& device) {
    return device->health() != Health::kDown && CheckOpen(client, *device).ok();
  });
  return devices;
}

absl::StatusOr<DeviceList> OpenDevices(Client& client, const std::string& near) {
  DeviceList devices = AllowedDevices(client, near);
  absl::Status closed;
  std::erase_if(devices, [&](const auto& device) {
    const absl::Status open = CheckOpen(client, *device);
    closed.Update(open);
    return !open.ok();
  });
  if (!devices.empty()) return devices;
  RETURN_IF_ERROR(closed);
  RETURN_IF_ERROR(client.host().devices.CheckUsable());
  return Error(Reason::kDenied,
               "tenant %s may use none of this host's devices; ask the operator to allow one",
               client.tenant().name());
}

absl::StatusOr<std::shared_ptr<Device>> OpenDevice(Client& client, const std::string& selector) {
  absl::StatusOr<std::shared_ptr<Device>> device = FindDevice(AllowedDevices(client), selector);
  if (!device.ok()) {
    if (!FindDevice(client.host().devices.devices(), selector).ok()) return device;
    return Error(Reason::kDenied, "tenant %s may not use %s; choose another, or ask the operator",
                 client.tenant().name(), selector);
  }
  RETURN_IF_ERROR(CheckOpen(client, **device));
  return device;
}

absl::Status CheckDeviceCount(int named) {
  constexpr int kMost = 64;
  if (named <= kMost) return absl::OkStatus();
  return Error(Reason::kInvalid, "%d devices are named; name at most %d", named, kMost);
}

absl::StatusOr<std::vector<std::shared_ptr<Domain>>> ChooseDomains(
    Client& client, std::span<const std::string> selectors, const std::string& near,
    BufferKind kind) {
  DeviceList devices;
  for (const std::string& selector : selectors) {
    ASSIGN_OR_RETURN(std::shared_ptr<Device> device, OpenDevice(client, selector));
    if (std::count(devices.begin(), devices.end(), device) == 0) {
      devices.push_back(std::move(device));
    }
  }
  if (devices.empty()) {
    ASSIGN_OR_RETURN(const DeviceList open, OpenDevices(client, near));
    const auto able = std::find_if(open.begin(), open.end(), [&](const auto& device) {
      return kind != BufferKind::kDmaBuf || device->caps().dmabuf;
    });
    // If none is able, the first says why.
    devices.push_back(able != open.end() ? *able : open.front());
  }

  if (client.host().devices.devices().size() > 1) client.state().regions->ExpectSeveralDevices();
  std::vector<std::shared_ptr<Domain>> domains;
  for (const std::shared_ptr<Device>& device : devices) {
    ASSIGN_OR_RETURN(domains.emplace_back(), client.domains().On(*device));
  }
  return domains;
}

}  // namespace rdmareg
