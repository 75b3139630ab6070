// The GPUs and RDMA NICs on the PCI bus, as sysfs shows them whether or not their drivers work.
#ifndef RDMAREG_DAEMON_CTL_DOCTOR_PCI_H_
#define RDMAREG_DAEMON_CTL_DOCTOR_PCI_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rdmareg::ctl {

struct PciDevice {
  enum class Kind : uint8_t { kNvidiaGpu, kAmdGpu, kNic };

  uint64_t LargestBar() const;  // In bytes; 0 if unknown.
  // The directories of the switch ports between it and its root port.
  std::vector<std::string> SwitchPorts() const;

  Kind kind;
  std::string address;
  std::string directory;
};

std::vector<PciDevice> ListPciDevices(const std::string& root);

// Whether a bridge's Access Control Services send traffic between its devices up to the root
// complex. Nothing if that cannot be read, which takes root.
std::optional<bool> RedirectsPeerTraffic(const std::string& directory);

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_DOCTOR_PCI_H_
