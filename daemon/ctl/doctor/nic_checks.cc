#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "daemon/ctl/doctor/checks.h"
#include "daemon/device/route.h"
#include "daemon/device/sysfs.h"

namespace rdmareg::ctl {
namespace {

void CheckPresence(const DeviceSource::Found& nics, Findings& findings) {
  for (const auto& device : nics.devices) {
    const DeviceCaps& caps = device->caps();
    findings.Pass("nics", device->name(),
                  absl::StrFormat("provider %s, firmware %s%s%s", caps.provider, caps.firmware,
                                  caps.pci_address.empty() ? "" : ", at ", caps.pci_address));
  }
  for (const SkippedDevice& device : nics.skipped) {
    findings.Add({nics.devices.empty() ? Verdict::kFail : Verdict::kWarn, "nics", device.name,
                  device.why,
                  "the daemon skips this NIC if it meets the same; run this as root, or where the "
                  "daemon runs, to see what it sees"});
  }
  if (nics.devices.empty() && nics.skipped.empty()) {
    findings.Add(
        {Verdict::kFail, "nics", "", "the kernel lists no RDMA NIC",
         "load the NIC's RDMA driver (such as mlx5_ib) and ib_uverbs; to try without "
         "one, use `rdma link add rxe0 type rxe netdev eth0` or `rdmaregd --device soft`"});
  }
}

void CheckPort(const Device& device, const Port& port, Verdict if_unusable, Findings& findings) {
  const std::string subject = absl::StrFormat("%s/%d", device.name(), port.number);
  const bool roce = port.link_layer == LinkLayer::kEthernet;
  const std::string interface = port.interface.empty() ? "its interface" : port.interface;
  const auto route = ChoosePort(device.name(), {&port, 1}, {});
  if (!port.active) {
    findings.Add({if_unusable, "port_state", subject, "down",
                  roce ? "check the cable, and that " + interface + " is up"
                       : "check the cable, and that a subnet manager runs"});
  } else if (!route.ok()) {
    findings.Add({if_unusable, "port_state", subject, "up, but its GID table is empty",
                  "give " + interface + " an IP address in this network namespace"});
  } else if (roce && (route->gid.type != GidType::kRoceV2 || route->gid.gid.IsLinkLocal())) {
    findings.Warn("port_state", subject, "up, but without a routable RoCEv2 address",
                  "give " + interface + " an IP address");
  } else {
    findings.Pass("port_state", subject,
                  absl::StrFormat("up, %s, MTU %d, GID %d is %s", NameOf(route->gid.type), port.mtu,
                                  route->gid.index, route->gid.gid.ToString()));
  }
}

void CheckDomain(Device& device, Findings& findings) {
  if (const auto domain = device.CreateDomain(); !domain.ok()) {
    findings.Add({Verdict::kFail, "pd_allocation", device.name(),
                  std::string(domain.status().message()),
                  "see the kernel's log, `rdma resource` and the rdma cgroup's limits"});
  } else {
    findings.Pass("pd_allocation", device.name(), "a protection domain can be allocated");
  }
}

void CheckKernel(const HostInfo& host, Findings& findings) {
  const std::string release = ReadAttribute(host.root + "/proc/sys/kernel/osrelease").value_or("?");
  const std::pair<std::string, std::string> parts = absl::StrSplit(release, absl::ByAnyChar(".-"));
  std::pair<int, int> version;
  const bool recent = absl::SimpleAtoi(parts.first, &version.first) &&
                      absl::SimpleAtoi(parts.second, &version.second) &&
                      version >= std::pair(5, 12);
  // Distributions bring the feature to older kernels, so a NIC's word counts for more.
  if (recent || absl::c_any_of(host.nics.devices, [](const auto& d) { return d->caps().dmabuf; })) {
    findings.Pass("dmabuf_kernel", "", "Linux " + release + " can register dma-bufs");
  } else {
    findings.Warn("dmabuf_kernel", "",
                  "Linux " + release + " cannot register dma-bufs, so GPU memory is staged",
                  "use Linux 5.12 or later");
  }
}

void CheckProvider(const Device& device, Findings& findings) {
  if (device.caps().dmabuf) {
    findings.Pass("dmabuf_provider", device.name(), "it takes dma-bufs");
  } else {
    findings.Warn("dmabuf_provider", device.name(),
                  device.caps().provider + " takes no dma-bufs here, so GPU memory is staged",
                  "use a recent kernel and rdma-core with a NIC that does, such as mlx5");
  }
}

}  // namespace

void CheckNics(const HostInfo& host, Findings& findings) {
  const DeviceList& devices = host.nics.devices;
  CheckPresence(host.nics, findings);
  // A spare port without a cable is common, and harmless.
  const Verdict if_unusable = ChooseRoute(devices, {}).ok() ? Verdict::kWarn : Verdict::kFail;
  for (const auto& device : devices) {
    for (const Port& port : device->ports()) CheckPort(*device, port, if_unusable, findings);
  }
  for (const auto& device : devices) CheckDomain(*device, findings);
  CheckKernel(host, findings);
  for (const auto& device : devices) CheckProvider(*device, findings);
}

}  // namespace rdmareg::ctl
