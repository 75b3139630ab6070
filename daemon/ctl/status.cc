// rdmaregctl status and devices.
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "daemon/ctl/call.h"
#include "daemon/ctl/command.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/table.h"
#include "daemon/support/units.h"
#include "proto/admin.pb.h"

namespace rdmareg::ctl {
namespace {

std::string RenderStatus(const v1::DaemonStatus& status) {
  Table summary({"", ""});
  summary.Add("daemon", absl::StrFormat("rdmaregd %s, pid %d, up %s", status.release(),
                                        status.pid(), FormatAge(status.uptime_seconds())));
  if (status.binary_replaced()) summary.Add("upgrade", "a newer rdmaregd is waiting for a restart");
  if (status.draining()) summary.Add("draining", "no new clients until `rdmaregctl undrain host`");
  summary.Add("epoch", absl::StrFormat("%016x", status.epoch()));
  const auto text_or = [&](const std::string& text, const char* none) -> std::string {
    if (status.partial()) return "shown only to root";
    return text.empty() ? none : text;
  };
  summary.Add("config", text_or(status.config_file(), "built-in defaults"));
  if (!status.config_error().empty()) summary.Add("reload failed", status.config_error());
  for (const std::string& warning : status.config_warnings()) summary.Add("warning", warning);
  summary.Add("metrics", text_or(status.metrics_address(), "off"));
  summary.Add("devices",
              absl::StrFormat("%d, %d healthy", status.devices(), status.healthy_devices()));
  summary.Add("tenants", status.tenants());
  summary.Add("clients", status.clients());
  summary.Add("regions", status.regions());
  summary.Add("leases", status.leases());
  summary.Add("bytes", FormatSize(status.bytes()));
  summary.Add("endpoints", status.endpoints());
  summary.Add("names", status.names());

  Table budgets({"HOST BUDGET", ">USED", ">LIMIT"});
  for (const v1::Usage& usage : status.usage()) {
    budgets.Add(usage.resource(), FormatAmount(usage.resource(), usage.used()),
                FormatAmount(usage.resource(), usage.limit()));
  }
  return summary.ToString() + "\n" + budgets.ToString();
}

std::string RenderDevices(const v1::DeviceListing& listing) {
  const auto yes_no = [](bool value) { return value ? "yes" : "no"; };
  Table devices(
      {"DEVICE", "PROVIDER", "HEALTH", "DMA-BUF", "DIRECT", ">MAX REGION", "PCI", ">NUMA"});
  Table ports({"PORT", "STATE", "LINK", ">MTU", "INTERFACE", "ADDRESSES"});
  for (const v1::Device& device : listing.devices()) {
    devices.Add(device.name(), device.provider(),
                device.health() + (device.draining() ? ",draining" : ""), yes_no(device.dmabuf()),
                yes_no(device.direct()), FormatAmount("bytes", device.max_region_bytes()),
                device.pci_address(),
                device.numa_node() < 0 ? "" : absl::StrCat(device.numa_node()));
    for (const v1::Port& port : device.ports()) {
      ports.Add(absl::StrCat(device.name(), "/", port.number()), port.active() ? "up" : "down",
                port.link_layer(), port.mtu(), port.interface(),
                absl::StrJoin(port.addresses(), " "));
    }
  }
  std::string text = devices.ToString() + "\n" + ports.ToString();
  if (listing.skipped().empty()) return text;

  Table skipped({"SKIPPED", "WHY"});
  for (const v1::SkippedDevice& device : listing.skipped())
    skipped.Add(device.name(), device.why());
  return text + "\n" + skipped.ToString();
}

}  // namespace

void AddStatus(Command root) {
  root.Add(
      "status", "Show the daemon, its totals and the host's budgets", [](const Context& context) {
        return Show(context, Call<v1::DaemonStatus>(context, "GetStatus", v1::GetStatusRequest()),
                    RenderStatus);
      });
  root.Add("devices", "List the NICs in use, and those skipped and why",
           [](const Context& context) {
             return Show(context,
                         Call<v1::DeviceListing>(context, "ListDevices", v1::ListDevicesRequest()),
                         RenderDevices);
           });
}

}  // namespace rdmareg::ctl
