// What makes a working NIC or GPU slower than it should be, or wrong in rare cases.
#include <fstream>
#include <optional>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/ctl/doctor/checks.h"
#include "daemon/ctl/doctor/link.h"
#include "daemon/device/sysfs.h"
#include "daemon/device/verbs/quirks.h"

namespace rdmareg::ctl {
namespace {

void CheckProviderRelease(const Device& device, Findings& findings) {
  const int release = RdmaCoreRelease();
  const std::string& provider = device.caps().provider;
  const Quirks quirks = Quirks::Of(provider);
  const std::string ours = release != 0 ? absl::StrCat("rdma-core ", release) : "this rdma-core";
  if (quirks.copies_receives) {
    findings.Warn("rdma_core", device.name(),
                  provider + " cannot receive messages into memory here",
                  "use writes with an immediate, or another NIC");
  } else if (quirks.empty_takes_length) {
    findings.Warn("rdma_core", device.name(),
                  absl::StrFormat("%s has faults in %s, which the daemon avoids%s", provider, ours,
                                  quirks.wrong_fetch_and_add ? " by refusing atomics" : ""),
                  "use rdma-core 50 or later");
  } else if (!device.caps().dmabuf && release < quirks.first_with_dmabuf) {
    findings.Warn("rdma_core", device.name(),
                  absl::StrFormat("%s has no dma-buf in %s", provider, ours),
                  absl::StrFormat("use rdma-core %d or later", quirks.first_with_dmabuf));
  } else {
    findings.Pass("rdma_core", device.name(),
                  ours + " has no fault that we know of for " + provider);
  }
}

void CheckEthernet(const std::string& subject, const Port& port, uint32_t traffic_class,
                   Findings& findings) {
  if (const std::optional<uint32_t> lossless = LosslessPriorities(port.interface);
      traffic_class == 0 && lossless.value_or(0) != 0 && (*lossless & 1) == 0) {
    findings.Warn(
        "flow_control", subject,
        absl::StrFormat("priority flow control is on (mask %#x), but not for the priority "
                        "of traffic class 0, which endpoints use by default",
                        *lossless),
        "set `traffic_class` in the configuration to the fabric's, often 106");
  }
  if (const uint32_t rated = RatedSpeed(port.interface);
      port.speed_mbps != 0 && port.speed_mbps < rated) {
    findings.Warn(
        "link_speed", subject,
        absl::StrFormat("it runs at %d Gb/s, and can do %d", port.speed_mbps / 1000, rated / 1000),
        "check the cable and the switch port's settings");
  }
}

// Sysfs has "16" for a width, and "32.0 GT/s PCIe" for a speed.
double LinkFigure(const PciDevice& device, const char* name) {
  const std::string text = ReadAttribute(device.directory + "/" + name).value_or("");
  double figure = 0;
  return absl::SimpleAtod(text.substr(0, text.find(' ')), &figure) ? figure : 0;
}

void CheckSlot(const PciDevice& device, Findings& findings) {
  const double width = LinkFigure(device, "current_link_width");
  const double speed = LinkFigure(device, "current_link_speed");
  const double rated_width = LinkFigure(device, "max_link_width");
  const double rated_speed = LinkFigure(device, "max_link_speed");
  if (width == 0 || speed == 0) return;
  const std::string now = absl::StrFormat("x%g at %g GT/s", width, speed);
  // An idle GPU slows its link to save power.
  if (width < rated_width || (speed < rated_speed && device.kind == PciDevice::Kind::kNic)) {
    findings.Warn(
        "pcie_link", device.address,
        absl::StrFormat("%s, and the card can do x%g at %g GT/s", now, rated_width, rated_speed),
        "reseat the card, or move it to a faster slot");
  } else {
    findings.Pass("pcie_link", device.address, now);
  }
}

void CheckPeerToPeer(const HostInfo& host, Findings& findings) {
  const std::string path =
      "/boot/config-" + ReadAttribute(host.root + "/proc/sys/kernel/osrelease").value_or("");
  std::ifstream config(host.root + path);
  if (!config) {
    return findings.Warn(
        "p2p_dma", "", "cannot read " + path,
        "check that the kernel has CONFIG_PCI_P2PDMA and CONFIG_DMABUF_MOVE_NOTIFY");
  }
  std::vector<std::string> missing = {"CONFIG_PCI_P2PDMA=y", "CONFIG_DMABUF_MOVE_NOTIFY=y"};
  for (std::string line; std::getline(config, line);) std::erase(missing, line);
  if (missing.empty()) return findings.Pass("p2p_dma", "", "the kernel lets a NIC reach AMD GPUs");
  findings.Warn("p2p_dma", "", "the kernel lacks " + absl::StrJoin(missing, " and "),
                "use a kernel with both options, or NICs cannot reach an AMD GPU's own memory");
}

}  // namespace

void CheckHardware(const HostInfo& host, Findings& findings) {
  for (const auto& device : host.nics.devices) {
    CheckProviderRelease(*device, findings);
    for (const Port& port : device->ports()) {
      if (!port.active || port.link_layer != LinkLayer::kEthernet) continue;
      CheckEthernet(absl::StrFormat("%s/%d", device->name(), port.number), port, host.traffic_class,
                    findings);
    }
  }
  for (const PciDevice& device : host.pci) CheckSlot(device, findings);
  if (absl::c_any_of(host.pci, [](const auto& d) { return d.kind == PciDevice::Kind::kAmdGpu; })) {
    CheckPeerToPeer(host, findings);
  }
}

}  // namespace rdmareg::ctl
