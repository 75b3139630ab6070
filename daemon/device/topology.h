// How far apart PCI devices are.
#ifndef RDMAREG_DAEMON_DEVICE_TOPOLOGY_H_
#define RDMAREG_DAEMON_DEVICE_TOPOLOGY_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/call_once.h"
#include "daemon/device/device.h"

namespace rdmareg {

// What traffic between two devices must cross, best first.
enum class Distance : uint8_t {
  kSwitch,      // At most one PCIe switch.
  kSwitches,    // Several, but no host bridge.
  kHostBridge,  // One host bridge.
  kNode,        // The link between host bridges of one NUMA node.
  kSystem,      // The link between NUMA nodes.
  kUnknown,
};

const char* NameOf(Distance distance);  // "switch", "switches", "host_bridge", "node", ...

// "0000:3b:00.0" from any usual spelling, such as CUDA's "00000000:3B:00.0" or "3b:00.0".
std::optional<std::string> CanonicalPciAddress(std::string_view text);

// Thread-safe. The first question that needs it runs hwloc's discovery, which reads sysfs for some
// tens of milliseconds. Only a small table is kept, and later questions touch only memory.
class Topology {
 public:
  // Of this host, or of the one that an hwloc XML file describes.
  explicit Topology(std::string xml_path = "") : xml_path_(std::move(xml_path)) {}

  Distance Between(std::string_view pci_address, std::string_view other) const;
  int NumaNode(std::string_view pci_address) const;  // -1 if unknown.

  // `devices`, nearest to `pci_address` first. GPUs that are equally near to several NICs get
  // different first choices. With one device or no address, nothing is discovered or reordered.
  DeviceList Nearest(std::string_view pci_address, DeviceList devices) const;
  // The same for NICs that are known by their addresses. Returns indices into `nics`.
  std::vector<size_t> Rank(std::string_view pci_address,
                           const std::vector<std::string>& nics) const;

 private:
  struct Place {
    std::vector<uint64_t> bridges;  // From the host bridge down.
    int numa_node = -1;
    uint32_t model = 0;  // Vendor and device id.
  };

  void Load() const;
  const Place* Find(std::string_view pci_address) const;
  static Distance Between(const Place* a, const Place* b);

  const std::string xml_path_;
  mutable absl::once_flag loaded_;
  mutable std::map<std::string, Place> places_;  // Constant once loaded.
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_TOPOLOGY_H_
