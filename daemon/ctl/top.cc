// rdmaregctl top: a live view by tenant or client, port and device.
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "daemon/ctl/activity.h"
#include "daemon/ctl/call.h"
#include "daemon/ctl/command.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/table.h"
#include "daemon/support/error.h"
#include "daemon/support/units.h"
#include "proto/admin.pb.h"

namespace rdmareg::ctl {
namespace {

struct Options {
  absl::Duration interval = absl::Seconds(1);
  uint64_t count = 0;
  bool clients = false;
};

// With the largest tenants first.
absl::StatusOr<v1::Figures> TakeSample(const Context& context) {
  ASSIGN_OR_RETURN(auto sample, Call<v1::Figures>(context, "GetFigures", v1::Filter()));
  auto& tenants = *sample.mutable_tenants();
  std::stable_sort(tenants.pointer_begin(), tenants.pointer_end(),
                   [](const auto* a, const auto* b) { return a->bytes() > b->bytes(); });
  return sample;
}

template <typename Counters>
std::string Throttled(const Counters& rates) {
  const uint64_t waited = rates.limited_microseconds() + rates.yielded_microseconds();
  return absl::StrFormat("%.0f%%", 100 * PartOfTime(waited));
}

std::string RenderTenants(const v1::Activity& activity) {
  Table table({"TENANT", ">CLIENTS", ">REGIONS", ">BYTES", ">HITS/S", ">MISSES/S", ">REFUSALS/S",
               ">OPS/S", ">MOVED/S", ">PEERS/S", ">STAGED/S", ">QUEUE", ">THROTTLED", ">P99",
               ">FAR"});
  for (int i = 0; i < activity.tenants_size(); ++i) {
    const v1::TenantInfo& tenant = activity.tenants(i);
    const v1::TenantInfo::Counters& rates = activity.tenant_rates(i).per_second();
    table.Add(tenant.name(), tenant.clients(), tenant.regions(), FormatSize(tenant.bytes()),
              rates.cache_hits(), rates.cache_misses(), rates.refusals(), rates.operations(),
              FormatSize(rates.transferred_bytes()), FormatSize(rates.peer_bytes()),
              FormatSize(rates.staged_bytes()), tenant.queue_depth(), Throttled(rates),
              FormatLatency(activity.tenant_rates(i).p99_microseconds()),
              FormatSize(tenant.far_bytes()));
  }
  return table.ToString();
}

std::string RenderClients(const v1::Activity& activity) {
  Table table({">CLIENT", "TENANT", ">PID", "COMMAND", ">OPS/S", ">MOVED/S", ">STAGED/S", ">QUEUE",
               ">THROTTLED", ">FAR"});
  for (int i = 0; i < activity.clients_size(); ++i) {
    const v1::ClientInfo& client = activity.clients(i);
    const v1::ClientInfo::Counters& rates = activity.client_rates(i).per_second();
    table.Add(client.id(), client.tenant(), client.pid(), client.command(), rates.operations(),
              FormatSize(rates.transferred_bytes()), FormatSize(rates.staged_bytes()),
              client.queue_depth(), Throttled(rates), FormatSize(client.far_bytes()));
  }
  return table.ToString();
}

std::string RenderPorts(const v1::Activity& activity) {
  Table ports({"PORT", "STATE", ">SENT/S", ">RECEIVED/S", ">ERRORS/S", ">RETRANSMITS/S",
               ">NOT READY/S", ">CONGESTION/S", ">WAIT/S"});
  Table users({"PORT", "TRAFFIC OF", ">BYTES/S"});
  for (int i = 0; i < activity.ports_size(); ++i) {
    const v1::Activity::PortRates& port = activity.port_rates(i);
    const v1::PortInfo::Counters& rates = port.per_second();
    const std::string name = absl::StrCat(port.device(), "/", port.port());
    ports.Add(name, activity.ports(i).active() ? "up" : "down", FormatSize(rates.sent_bytes()),
              FormatSize(rates.received_bytes()), rates.errors(), rates.retransmissions(),
              rates.not_ready(), rates.congestion(), rates.transmit_wait());
    const auto add = [&](const std::string& whose, uint64_t bytes) {
      if (bytes > 0) users.Add(name, whose, FormatSize(bytes));
    };
    for (const v1::PortInfo::Use& use : port.tenants()) {
      add(use.tenant(), use.posted_bytes());
      add("peers of " + use.tenant(), use.peer_bytes());
    }
    add("(unattributed)", port.unattributed_bytes());
  }
  return ports.ToString() + "\n" + users.ToString();
}

std::string RenderDevices(const v1::Figures& sample) {
  Table table({"DEVICE", "HEALTH", "TENANT", ">REGIONS", ">SIZE", ">ENDPOINTS"});
  for (const v1::Device& device : sample.devices()) {
    const std::string health = device.health() + (device.draining() ? ",draining" : "");
    bool idle = true;
    for (const v1::TenantInfo& tenant : sample.tenants()) {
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

std::string RenderStatus(const v1::DaemonStatus& status) {
  return absl::StrFormat("rdmaregd %s, up %s: %s, %s, %s, %s, %s", status.release(),
                         FormatAge(status.uptime_seconds()), Count(status.tenants(), "tenant"),
                         Count(status.clients(), "client"), Count(status.regions(), "region"),
                         Count(status.endpoints(), "endpoint"), FormatSize(status.bytes()));
}

std::string Render(const v1::Figures& now, const v1::Activity& activity, const Options& options) {
  return absl::StrCat(now.has_status()
                          ? RenderStatus(now.status())
                          : "Only your own tenant is shown; others' traffic is unattributed.",
                      "\n\n", options.clients ? RenderClients(activity) : RenderTenants(activity),
                      "\n", RenderPorts(activity), "\n", RenderDevices(now));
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
    if (rows-- > 0)
      absl::StrAppend(&screen, line.substr(0, size.ws_col > 0 ? size.ws_col - 1 : line.size()),
                      "\x1b[K\n");
  }
  Print(screen + "\x1b[J");
}

absl::Status Top(const Context& context, const Options& options) {
  ASSIGN_OR_RETURN(v1::Figures now, TakeSample(context));
  constexpr absl::Duration kFirstInterval = absl::Milliseconds(250);
  for (uint64_t shown = 1;; ++shown) {
    absl::SleepFor(shown == 1 ? std::min(options.interval, kFirstInterval) : options.interval);
    const v1::Figures before = std::move(now);
    ASSIGN_OR_RETURN(now, TakeSample(context));
    const v1::Activity activity = ActivityBetween(before, now);
    context.json ? PrintJson(activity) : Draw(Render(now, activity, options));
    if (std::fflush(stdout) != 0 || shown == options.count) return absl::OkStatus();
  }
}

}  // namespace

void AddTop(Command root) {
  const auto options = std::make_shared<Options>();
  root.Add("top", "Watch use and rates by tenant and port",
           [options](const Context& context) { return Top(context, *options); })
      .Flag("--clients", options->clients, "Show each client instead of each tenant")
      .Option("--interval", options->interval, "The time between refreshes [1s]")
      .Option("--count", options->count, "Stop after this many");
}

}  // namespace rdmareg::ctl
