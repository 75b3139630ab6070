#include "daemon/device/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <tuple>

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

using Machine = std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)>;

Machine NewMachine() {
  hwloc_topology_t machine = nullptr;
  return {hwloc_topology_init(&machine) == 0 ? machine : nullptr, hwloc_topology_destroy};
}

// Its fastest that is up. If none is, the speed is unknown.
Port BestPort(const Device& device) {
  Port best;
  for (Port& port : device.ports()) {
    if (port.active && port.speed_mbps >= best.speed_mbps) best = std::move(port);
  }
  return best;
}

}  // namespace

const char* NameOf(Distance distance) {
  constexpr std::array kNames = {"switch",  "switches", "host_bridge", "node",
                                 "package", "system",   "unknown"};
  return kNames[static_cast<size_t>(distance)];
}

absl::Status Topology::CheckEnvironment() {
  const char* const path = std::getenv("HWLOC_XMLFILE");  // NOLINT(concurrency-mt-unsafe)
  if (path == nullptr || *path == '\0') return absl::OkStatus();
  const Machine machine = NewMachine();
  if (machine && hwloc_topology_set_xml(machine.get(), path) == 0 &&
      hwloc_topology_load(machine.get()) == 0) {
    return absl::OkStatus();
  }
  return Error(Reason::kInvalid,
               "HWLOC_XMLFILE names %s, which is not an hwloc 2 topology that this user can read; "
               "write one with `lstopo --whole-io FILE.xml`, or unset the variable",
               path);
}

void Topology::CopyDescription(const std::string& path) {
  std::error_code ignored;  // Only a diagnostic depends on the copy.
  std::filesystem::remove(path, ignored);
  const char* const source = std::getenv("HWLOC_XMLFILE");  // NOLINT(concurrency-mt-unsafe)
  if (source != nullptr) std::filesystem::copy_file(source, path, ignored);
}

void Topology::Load() const {
  const Machine owner = NewMachine();
  hwloc_topology* const machine = owner.get();
  if (machine == nullptr) return;
  if (!xml_path_.empty() && hwloc_topology_set_xml(machine, xml_path_.c_str()) != 0) return;
  // These would start a GPU runtime, or move this thread from CPU to CPU.
  for (const char* component : {"cuda", "nvml", "rsmi", "opencl", "levelzero", "gl", "x86"}) {
    hwloc_topology_set_components(machine, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  }
  // A container's cpuset must not hide the NUMA node that a device hangs on.
  hwloc_topology_set_flags(machine, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  hwloc_topology_set_cache_types_filter(machine, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_type_filter(machine, HWLOC_OBJ_BRIDGE, HWLOC_TYPE_FILTER_KEEP_ALL);
  hwloc_topology_set_type_filter(machine, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
  if (hwloc_topology_load(machine) != 0) return;

  for (hwloc_obj_t node = nullptr;
       (node = hwloc_get_next_obj_by_type(machine, HWLOC_OBJ_NUMANODE, node)) != nullptr;) {
    const hwloc_obj* const package =
        hwloc_get_ancestor_obj_by_type(machine, HWLOC_OBJ_PACKAGE, node);
    Node& entry = nodes_[static_cast<int>(node->os_index)];
    entry.package = (package != nullptr ? package : node)->gp_index;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (hwloc_bitmap_isset(node->cpuset, cpu) != 0) CPU_SET(cpu, &entry.cpus);
    }
  }
  for (hwloc_obj_t device = hwloc_get_next_pcidev(machine, nullptr); device != nullptr;
       device = hwloc_get_next_pcidev(machine, device)) {
    const auto& pci = device->attr->pcidev;
    Place& place = places_[PciAddress(pci.domain, pci.bus, pci.dev, pci.func)];
    place.model = uint32_t{pci.vendor_id} << 16 | pci.device_id;
    hwloc_obj_t above = device->parent;
    for (; hwloc_obj_type_is_io(above->type) != 0; above = above->parent) {
      place.bridges.insert(place.bridges.begin(), above->gp_index);
    }
    // A device that hangs on the whole of a machine with several nodes has none of its own.
    if (above->parent != nullptr || hwloc_bitmap_weight(above->nodeset) == 1) {
      place.numa_node = hwloc_bitmap_first(above->nodeset);
    }
  }
}

const Topology::Place* Topology::Find(std::string_view pci_address) const {
  const auto address = CanonicalPciAddress(pci_address);
  if (!address) return nullptr;
  absl::call_once(loaded_, [this] { Load(); });
  const auto found = places_.find(*address);
  return found == places_.end() ? nullptr : &found->second;
}

Distance Topology::BetweenNodes(int a, int b) const {
  if (a == b) return Distance::kNode;
  return nodes_.contains(a) && nodes_.contains(b) && nodes_.at(a).package == nodes_.at(b).package
             ? Distance::kPackage
             : Distance::kSystem;
}

Distance Topology::Between(const Place* a, const Place* b) const {
  if (a == nullptr || b == nullptr) return Distance::kUnknown;
  const auto [a_own, b_own] =
      std::mismatch(a->bridges.begin(), a->bridges.end(), b->bridges.begin(), b->bridges.end());
  const auto shared = a_own - a->bridges.begin();
  if (shared == 0) return BetweenNodes(a->numa_node, b->numa_node);
  if (shared == 1) return Distance::kHostBridge;
  // A switch is one upstream bridge, with a downstream bridge for each slot.
  const auto deepest = std::max(a->bridges.end() - a_own, b->bridges.end() - b_own);
  return deepest <= 1 ? Distance::kSwitch : Distance::kSwitches;
}

Distance Topology::Between(std::string_view pci_address, std::string_view other) const {
  return Between(Find(pci_address), Find(other));
}

int Topology::NumaNode(std::string_view pci_address) const {
  const Place* const place = Find(pci_address);
  return place == nullptr ? -1 : place->numa_node;
}

int Topology::NumaNode(const cpu_set_t& cpus) const {
  absl::call_once(loaded_, [this] { Load(); });
  for (const auto& [number, node] : nodes_) {
    cpu_set_t common;
    CPU_AND(&common, &cpus, &node.cpus);
    if (nodes_.size() > 1 && CPU_EQUAL(&common, &cpus)) return number;
  }
  return -1;
}

DeviceList Topology::Nearest(std::string_view pci_address, DeviceList devices,
                             int numa_node) const {
  if (devices.size() < 2) return devices;
  devices = Rank(pci_address, std::move(devices), numa_node);
  if (const auto chosen = overrides_.find(CanonicalPciAddress(pci_address).value_or("host"));
      chosen != overrides_.end()) {
    std::stable_partition(devices.begin(), devices.end(),
                          [&](const auto& device) { return device->name() == chosen->second; });
  }
  return devices;
}

DeviceList Topology::Rank(std::string_view pci_address, DeviceList devices, int numa_node) const {
  const Place* const gpu = Find(pci_address);
  uint32_t fastest = 0;
  for (const auto& device : devices) fastest = std::max(fastest, BestPort(*device).speed_mbps);

  // Lower is better.
  std::map<const Device*, std::tuple<bool, Distance, int64_t, bool>> ranks;
  for (const auto& device : devices) {
    const Port port = BestPort(*device);
    const DeviceCaps& caps = device->caps();
    Distance distance = Distance::kUnknown;
    if (gpu != nullptr) {
      distance = Between(gpu, Find(caps.pci_address));
    } else if (numa_node >= 0) {
      distance = BetweenNodes(numa_node,
                              caps.numa_node >= 0 ? caps.numa_node : NumaNode(caps.pci_address));
    }
    ranks[device.get()] = {port.speed_mbps != 0 && port.speed_mbps < fastest / 2, distance,
                           -int64_t{port.speed_mbps}, port.link_layer == LinkLayer::kEthernet};
  }
  const auto rank_of = [&](const auto& device) { return ranks.at(device.get()); };
  std::ranges::stable_sort(devices, {}, rank_of);

  // Two GPUs and two NICs often share a switch. The nth such GPU starts at the nth NIC.
  const Place* const first = gpu != nullptr ? Find(devices.front()->caps().pci_address) : nullptr;
  if (first == nullptr) return devices;
  ptrdiff_t earlier = 0;
  for (auto other = places_.begin(); &other->second != gpu; ++other) {
    const Place& place = other->second;
    if (place.model == gpu->model && Between(&place, first) == Between(gpu, first)) ++earlier;
  }
  const ptrdiff_t tied = std::ranges::count(devices, rank_of(devices.front()), rank_of);
  std::rotate(devices.begin(), devices.begin() + earlier % tied, devices.begin() + tied);
  return devices;
}

}  // namespace rdmareg
