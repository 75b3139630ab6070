// rdmaregctl top: a live view by tenant and device.
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <memory>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "daemon/ctl/call.h"
#include "daemon/ctl/command.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/table.h"
#include "daemon/support/error.h"
#include "daemon/support/units.h"
#include "proto/admin.pb.h"

namespace rdmareg::ctl {
namespace {

using Counters = v1::TenantInfo::Counters;

struct Options {
  absl::Duration interval = absl::Seconds(1);
  uint64_t count = 0;
};

struct Sample {
  absl::Time taken;
  v1::DaemonStatus status;
  v1::DeviceListing devices;
  v1::TenantListing tenants;  // The largest first.
};

absl::StatusOr<Sample> TakeSample(const Context& context) {
  Sample sample;
  RETURN_IF_ERROR(CallDaemon(context, "GetStatus", v1::GetStatusRequest(), sample.status));
  RETURN_IF_ERROR(CallDaemon(context, "ListDevices", v1::ListDevicesRequest(), sample.devices));
  RETURN_IF_ERROR(CallDaemon(context, "ListTenants", v1::Filter(), sample.tenants));
  sample.taken = absl::Now();
  auto& tenants = *sample.tenants.mutable_tenants();
  std::stable_sort(tenants.pointer_begin(), tenants.pointer_end(),
                   [](const auto* a, const auto* b) { return a->bytes() > b->bytes(); });
  return sample;
}

std::string RenderDevices(const Sample& sample) {
  Table table({"DEVICE", "HEALTH", "TENANT", ">REGIONS", ">SIZE", ">ENDPOINTS"});
  for (const v1::Device& device : sample.devices.devices()) {
    const std::string health = device.health() + (device.draining() ? ",draining" : "");
    bool idle = true;
    for (const v1::TenantInfo& tenant : sample.tenants.tenants()) {
      for (const v1::TenantInfo::OnDevice& use : tenant.devices()) {
        if (use.device() != device.name()) continue;
        table.Add(device.name(), health, tenant.name(), use.regions(), FormatSize(use.bytes()),
                  use.endpoints());
        idle = false;
      }
    }
    if (idle) table.Add(device.name(), health);
  }
  return table.ToString();
}

std::string RenderTenants(const Sample& now, const Sample& before) {
  std::map<std::string, Counters> earlier;
  for (const v1::TenantInfo& tenant : before.tenants.tenants()) {
    earlier[tenant.name()] = tenant.counters();
  }
  const double seconds = absl::ToDoubleSeconds(now.taken - before.taken);

  Table table({"TENANT", ">CLIENTS", ">REGIONS", ">BYTES", ">HITS/S", ">MISSES/S", ">REFUSALS/S",
               ">OPS/S", ">MOVED/S"});
  for (const v1::TenantInfo& tenant : now.tenants.tenants()) {
    const auto rate = [&](uint64_t (Counters::*counter)() const) -> uint64_t {
      const uint64_t total = (tenant.counters().*counter)();
      const uint64_t last = (earlier[tenant.name()].*counter)();
      // A counter falls when its tenant or the daemon starts anew.
      const auto gain = static_cast<double>(total >= last ? total - last : total);
      return seconds > 0 ? static_cast<uint64_t>(std::ceil(gain / seconds)) : 0;
    };
    table.Add(tenant.name(), tenant.clients(), tenant.regions(), FormatSize(tenant.bytes()),
              rate(&Counters::cache_hits), rate(&Counters::cache_misses), rate(&Counters::refusals),
              rate(&Counters::operations), FormatSize(rate(&Counters::transferred_bytes)));
  }
  return table.ToString();
}

std::string Render(const Sample& now, const Sample& before) {
  const v1::DaemonStatus& status = now.status;
  return absl::StrFormat("rdmaregd %s, up %s: %s, %s, %s, %s, %s\n\n%s\n%s", status.release(),
                         FormatAge(status.uptime_seconds()), Count(status.tenants(), "tenant"),
                         Count(status.clients(), "client"), Count(status.regions(), "region"),
                         Count(status.endpoints(), "endpoint"), FormatSize(status.bytes()),
                         RenderTenants(now, before), RenderDevices(now));
}

// A terminal gets what fits of the frame, in place of the last. No mode of the terminal is changed,
// so there is nothing to restore when a signal ends the program.
void Draw(const std::string& frame) {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row < 2) {
    Print(frame + "\n");
    return;
  }
  std::string screen = "\x1b[H";
  int rows = size.ws_row - 1;
  for (const absl::string_view line : absl::StrSplit(frame, '\n')) {
    if (rows-- > 0) absl::StrAppend(&screen, line, "\x1b[K\n");
  }
  Print(screen + "\x1b[J");
}

absl::Status Top(const Context& context, const Options& options) {
  ASSIGN_OR_RETURN(Sample now, TakeSample(context));
  Sample before = now;
  for (uint64_t shown = 1;; ++shown) {
    context.json ? PrintJson(now.tenants) : Draw(Render(now, before));
    if (std::fflush(stdout) != 0 || shown == options.count) return absl::OkStatus();
    absl::SleepFor(options.interval);
    before = std::move(now);
    ASSIGN_OR_RETURN(now, TakeSample(context));
  }
}

}  // namespace

void AddTop(Command root) {
  const auto options = std::make_shared<Options>();
  root.Add("top", "Watch use and rates by tenant and device",
           [options](const Context& context) { return Top(context, *options); })
      .Option("--interval", options->interval, "The time between refreshes [1s]")
      .Option("--count", options->count, "Stop after this many");
}

}  // namespace rdmareg::ctl
