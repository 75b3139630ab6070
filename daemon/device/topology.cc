#include "daemon/device/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace rdmareg {
namespace {

std::string Address(uint32_t domain, uint32_t bus, uint32_t device, uint32_t function) {
  return absl::StrFormat("%04x:%02x:%02x.%x", domain, bus, device, function);
}

}  // namespace

const char* NameOf(Distance distance) {
  constexpr std::array kNames = {"switch", "switches", "host_bridge", "node", "system", "unknown"};
  return kNames[static_cast<size_t>(distance)];
}

std::optional<std::string> CanonicalPciAddress(std::string_view text) {
  std::vector<uint32_t> n;
  for (const absl::string_view part :
       absl::StrSplit(absl::string_view(text.data(), text.size()), absl::ByAnyChar(":."))) {
    if (!std::all_of(part.begin(), part.end(), absl::ascii_isxdigit) ||
        !absl::SimpleHexAtoi(part, &n.emplace_back())) {
      return std::nullopt;
    }
  }
  if (n.size() == 3) n.insert(n.begin(), 0);
  if (n.size() != 4 || n[1] > 0xff || n[2] > 0x1f || n[3] > 7) return std::nullopt;
  return Address(n[0], n[1], n[2], n[3]);
}

void Topology::Load() const {
  hwloc_topology_t machine = nullptr;
  if (hwloc_topology_init(&machine) != 0) return;
  const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner(machine,
                                                                          hwloc_topology_destroy);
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

  for (hwloc_obj_t device = hwloc_get_next_pcidev(machine, nullptr); device != nullptr;
       device = hwloc_get_next_pcidev(machine, device)) {
    const auto& pci = device->attr->pcidev;
    Place& place = places_[Address(pci.domain, pci.bus, pci.dev, pci.func)];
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

Distance Topology::Between(const Place* a, const Place* b) {
  if (a == nullptr || b == nullptr) return Distance::kUnknown;
  const auto [a_own, b_own] =
      std::mismatch(a->bridges.begin(), a->bridges.end(), b->bridges.begin(), b->bridges.end());
  const auto shared = a_own - a->bridges.begin();
  if (shared == 0) return a->numa_node == b->numa_node ? Distance::kNode : Distance::kSystem;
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

std::vector<size_t> Topology::Rank(std::string_view pci_address,
                                   const std::vector<std::string>& nics) const {
  std::vector<size_t> order(nics.size());
  std::iota(order.begin(), order.end(), 0);
  const Place* const gpu = nics.size() > 1 ? Find(pci_address) : nullptr;
  if (gpu == nullptr) return order;
  std::vector<Distance> distances(nics.size());
  for (const size_t i : order) distances[i] = Between(gpu, Find(nics[i]));
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return distances[a] < distances[b]; });

  // Two GPUs and two NICs often share a switch. The nth such GPU starts at the nth NIC.
  const Distance best = distances[order.front()];
  if (best == Distance::kUnknown) return order;
  const Place* const first = Find(nics[order.front()]);
  ptrdiff_t earlier = 0;
  for (auto other = places_.begin(); &other->second != gpu; ++other) {
    if (other->second.model == gpu->model && Between(&other->second, first) == best) ++earlier;
  }
  const ptrdiff_t tied = std::count(distances.begin(), distances.end(), best);
  std::rotate(order.begin(), order.begin() + earlier % tied, order.begin() + tied);
  return order;
}

DeviceList Topology::Nearest(std::string_view pci_address, DeviceList devices) const {
  std::vector<std::string> nics;
  for (const auto& device : devices) nics.push_back(device->caps().pci_address);
  DeviceList ordered;
  for (const size_t i : Rank(pci_address, nics)) ordered.push_back(std::move(devices[i]));
  return ordered;
}

}  // namespace rdmareg
