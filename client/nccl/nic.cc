#include "client/nccl/nic.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <span>
#include <string_view>

#include "client/nccl/errors.h"
#include "rdmareg/gpu.h"

namespace rdmareg::nccl {
namespace {

int ToInt(uint64_t value) { return static_cast<int>(std::min<uint64_t>(value, INT_MAX)); }

std::string PciPath(const std::string& address) {
  std::array<char, PATH_MAX> path{};
  const std::string link = "/sys/bus/pci/devices/" + address;
  return !address.empty() && realpath(link.c_str(), path.data()) != nullptr ? path.data() : "";
}

// NCCL takes a claim of GPU memory to cover a peer-memory module too, which a daemon cannot use.
// With a driver that exports no dma-bufs, that claim would fail a job that staging can run.
bool GpusExportDmaBufs() {
  for (int32_t gpu = 0; gpu < rdmareg_gpu_count(); ++gpu) {
    auto info = detail::Sized<rdmareg_gpu_info>();
    const bool known = rdmareg_gpu_get_info(gpu, &info) == RDMAREG_OK;
    if (known && info.dmabuf != 0) continue;
    Inform("GPUDirect RDMA is off: %s", known ? info.why_not : rdmareg_last_error());
    return false;
  }
  return true;
}

int EndpointQuota(const rdmareg_description& daemon) {
  for (const rdmareg_usage* usage : std::span(daemon.usage, daemon.usage_count)) {
    if (std::string_view(usage->resource) == "endpoints") return ToInt(usage->limit);
  }
  return INT_MAX;
}

const char* WhyUnfit(const rdmareg_device& device, const rdmareg_port& port,
                     const Settings& settings) {
  if (!Selects(settings.nics, device.name, port.number)) return "is not in NCCL_IB_HCA";
  if (std::string_view(device.health) == "failed") return "has failed";
  if (device.draining != 0) return "is drained";
  return port.active == 0 ? "is down" : nullptr;
}

}  // namespace

Result<std::vector<Nic>> FindNics(rdmareg_client* client, const Settings& settings) {
  const rdmareg_description* daemon = nullptr;
  RETURN_IF_FAILED(Status::Of(rdmareg_describe(client, nullptr, &daemon)));
  const detail::Handle<const rdmareg_description, rdmareg_description_free> owner(daemon);
  const std::span devices(daemon->devices, daemon->device_count);
  const bool exports =
      std::ranges::any_of(devices, &rdmareg_device::gpudirect) && GpusExportDmaBufs();

  std::vector<Nic> nics;
  std::string unfit;
  for (const rdmareg_device* device : devices) {
    // Each port of a card may be a PCI function with a port 1 of its own. NCCL takes equal GUIDs
    // and ports for one wire, and would use only half of such a card.
    int earlier_ports = 0;
    for (const Nic& nic : nics) {
      if (nic.guid == device->guid) earlier_ports = std::max(earlier_ports, nic.card_port);
    }
    for (const rdmareg_port* port : std::span(device->ports, device->port_count)) {
      if (const char* why = WhyUnfit(*device, *port, settings)) {
        unfit += std::string(device->name) + ":" + std::to_string(port->number) + " " + why + "; ";
        continue;
      }
      nics.push_back({.device = device->name,
                      .port = port->number,
                      .infiniband = std::string_view(port->link_layer) == "infiniband",
                      .pci_path = PciPath(device->pci_address),
                      .guid = device->guid,
                      .card_port = earlier_ports + ToInt(port->number),
                      .speed_mbps = ToInt(port->speed_mbps),
                      .max_connections = EndpointQuota(*daemon),
                      .gpudirect = exports && device->gpudirect != 0});
      Inform("using %s:%u as tenant %s, at %u Mb/s, %s", device->name, port->number, daemon->tenant,
             port->speed_mbps, nics.back().gpudirect ? "with GPUDirect" : "for host memory only");
    }
  }
  if (!nics.empty()) return nics;
  return Error(RDMAREG_DEVICE, "tenant %s has no NIC to use: %ssee `rdmaregctl devices`",
               daemon->tenant, unfit.c_str());
}

}  // namespace rdmareg::nccl
