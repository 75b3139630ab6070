// How far apart PCI devices are.
#ifndef RDMAREG_DAEMON_DEVICE_TOPOLOGY_H_
#define RDMAREG_DAEMON_DEVICE_TOPOLOGY_H_

#include <sched.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/call_once.h"
#include "daemon/device/device.h"
#include "daemon/device/sysfs.h"

namespace rdmareg {

// What traffic between two devices must cross, best first.
enum class Distance : uint8_t {
  kSwitch,      // At most one PCIe switch.
  kSwitches,    // Several, but no host bridge.
  kHostBridge,  // One host bridge.
  kNode,        // The link between host bridges of one NUMA node.
  kPackage,     // The link between NUMA nodes of one socket.
  kSystem,      // The link between sockets.
  kUnknown,
};

const char* NameOf(Distance distance);  // "switch", "switches", "host_bridge", "node", ...

// Thread-safe. The first question that needs it runs hwloc's discovery, which reads sysfs for some
// tens of milliseconds. Only a small table is kept, and later questions touch only memory.
class Topology {
 public:
  // Of this host, or of the one that an hwloc XML file describes.
  explicit Topology(std::string xml_path = "") : xml_path_(std::move(xml_path)) {}

  // Fails if $HWLOC_XMLFILE names a file that hwloc cannot use, which it would ignore in silence.
  static absl::Status CheckEnvironment();

  // Copies that file to `path`, for rdmaregctl. With no such file, it removes any earlier copy.
  static void CopyDescription(const std::string& path);

  // The operator's own choices of a NIC's name, by a GPU's PCI address or by "host". Call it before
  // any other thread has this object.
  void Override(std::map<std::string, std::string> choices) { overrides_ = std::move(choices); }

  Distance Between(std::string_view pci_address, std::string_view other) const;
  int NumaNode(std::string_view pci_address) const;  // -1 if unknown.

  // The node that has all of these CPUs, or -1.
  int NumaNode(const cpu_set_t& cpus) const;

  // `devices`, best first for the GPU at `pci_address` or, if that is unknown, for host memory on
  // `numa_node`. A NIC of less than half the best speed comes last. The others go by distance, then
  // speed, then InfiniBand before Ethernet. GPUs with several equal NICs get different first
  // choices. An override beats all that. With one device, nothing is discovered.
  DeviceList Nearest(std::string_view pci_address, DeviceList devices, int numa_node = -1) const;

 private:
  struct Place {
    std::vector<uint64_t> bridges;  // From the host bridge down.
    int numa_node = -1;
    uint32_t model = 0;  // Vendor and device id.
  };

  struct Node {
    uint64_t package = 0;
    cpu_set_t cpus{};
  };

  void Load() const;
  DeviceList Rank(std::string_view pci_address, DeviceList devices, int numa_node) const;
  const Place* Find(std::string_view pci_address) const;
  Distance Between(const Place* a, const Place* b) const;
  Distance BetweenNodes(int a, int b) const;

  const std::string xml_path_;
  std::map<std::string, std::string> overrides_;
  mutable absl::once_flag loaded_;
  // Constant once loaded.
  mutable std::map<std::string, Place> places_;
  mutable std::map<int, Node> nodes_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_TOPOLOGY_H_
