// What stands between a NIC and a GPU.
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "daemon/ctl/doctor/checks.h"
#include "daemon/device/sysfs.h"

namespace rdmareg::ctl {
namespace {

void CheckIommu(const HostInfo& host, Findings& findings) {
  std::vector<std::string> translated;
  for (const PciDevice& device : host.pci) {
    const std::string type = ReadAttribute(device.directory + "/iommu_group/type").value_or("");
    if (absl::StartsWith(type, "DMA")) translated.push_back(device.address);
  }
  if (translated.empty()) {
    findings.Pass("iommu", "", "off or in passthrough mode for every GPU and NIC");
    return;
  }
  findings.Warn("iommu", "",
                "the IOMMU translates for " + absl::StrJoin(translated, ", ") +
                    ", which can slow or block transfers between NIC and GPU",
                "boot with iommu=pt (on Arm, iommu.passthrough=1), unless the platform's vendor "
                "says otherwise");
}

void CheckAcs(const HostInfo& host, Findings& findings) {
  std::set<std::string> redirecting;
  bool unreadable = false;
  for (const PciDevice& device : host.pci) {
    for (const std::string& port : device.SwitchPorts()) {
      const std::optional<bool> redirects = RedirectsPeerTraffic(port);
      unreadable |= !redirects.has_value();
      if (redirects == true) redirecting.insert(LinkName(port));
    }
  }
  if (!redirecting.empty()) {
    findings.Warn("acs", "",
                  "ACS on " + absl::StrJoin(redirecting, ", ") +
                      " sends traffic between NIC and GPU through the CPU",
                  "turn ACS off in the firmware or with `setpci -s ADDRESS ECAP_ACS+6.w=0`, unless "
                  "virtual machines rely on it for isolation");
  } else if (unreadable) {
    findings.Warn("acs", "", "the PCIe switches' settings cannot be read", "run this as root");
  } else {
    findings.Pass("acs", "", "no PCIe switch redirects traffic between NIC and GPU");
  }
}

}  // namespace

void CheckPciPaths(const HostInfo& host, Findings& findings) {
  if (absl::c_all_of(host.pci, [](const auto& d) { return d.kind == PciDevice::Kind::kNic; })) {
    for (const char* id : {"iommu", "acs"}) findings.Pass(id, "", "does not matter without a GPU");
    return;
  }
  CheckIommu(host, findings);
  CheckAcs(host, findings);
}

}  // namespace rdmareg::ctl
