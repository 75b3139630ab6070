#include <linux/capability.h>

#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "daemon/ctl/call.h"
#include "daemon/ctl/doctor/checks.h"
#include "daemon/ctl/library.h"
#include "daemon/ctl/output.h"
#include "daemon/device/sysfs.h"
#include "daemon/support/units.h"
#include "proto/admin.pb.h"

namespace rdmareg::ctl {
namespace {

void CheckClientSockets(const Context& context, Findings& findings) {
  const std::string directory = ClientDirectory(context);
  const auto host = ProbeHost(context);
  if (host.ok() && (*host)->daemon != nullptr) {
    const rdmareg_description& daemon = *(*host)->daemon;
    const std::string serves =
        absl::StrCat("rdmaregd ", daemon.release, " serves tenant ", daemon.tenant, " in ",
                     directory, " with ", Count(daemon.device_count, "device"));
    if (std::ranges::any_of(DevicesOf(daemon),
                            [](const auto* nic) { return nic->draining == 0; })) {
      return findings.Pass("sockets", "client", serves);
    }
    return findings.Add(
        {Verdict::kFail, "sockets", "client", serves + ", and none takes new work",
         "see `rdmaregctl devices` for drains, and the tenant's `devices` in `rdmaregctl policy`"});
  }
  const std::string why = host.ok() ? (*host)->message : std::string(host.status().message());
  const rdmareg_reason reason = host.ok() ? (*host)->reason : RDMAREG_INTERNAL;
  if (!Exists(directory + "/fd.sock")) {
    findings.Warn("sockets", "client", why,
                  "start rdmaregd, or name its directory with --runtime-dir");
  } else if (reason == RDMAREG_UNAVAILABLE || reason == RDMAREG_TIMEOUT) {
    findings.Add({Verdict::kFail, "sockets", "client", why,
                  "the daemon has crashed or hangs; see its log, and restart it"});
  } else {
    findings.Warn("sockets", "client", why, "see whom the daemon's policy admits, and its quotas");
  }
}

std::optional<v1::DaemonStatus> CheckAdminSocket(const Context& context, Findings& findings) {
  const std::string path = context.runtime_dir + "/admin.sock";
  if (!Exists(path)) return {};
  const auto status = Call<v1::DaemonStatus>(context, "GetStatus", v1::GetStatusRequest());
  if (!status.ok()) {
    const bool denied = ReasonOf(status.status()) == Reason::kDenied;
    findings.Add({denied ? Verdict::kWarn : Verdict::kFail, "sockets", "admin",
                  std::string(status.status().message()),
                  denied ? "run this as root" : "see the daemon's log, and restart it"});
    return {};
  }
  findings.Pass("sockets", "admin", path + " answers");
  return *status;
}

// The daemon's directory in /proc, if it can be seen from here.
std::string ProcessOf(const v1::DaemonStatus& daemon, const HostInfo& host) {
  const std::string process = absl::StrCat(host.root, "/proc/", daemon.pid());
  return ReadAttribute(process + "/comm") == "rdmaregd" ? process : "";
}

// The first word after `label` on its line of a file in /proc.
std::string Field(const std::string& path, absl::string_view label) {
  const std::string text = ReadAttribute(path).value_or("");
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    if (!absl::ConsumePrefix(&line, label)) continue;
    line = absl::StripLeadingAsciiWhitespace(line);
    return std::string(line.substr(0, line.find(' ')));
  }
  return "";
}

// Only the daemon's limit matters. Without a daemon, ours is what one started here would get.
void CheckMemlock(const HostInfo& host, const std::string& daemon, Findings& findings) {
  const std::string process = daemon.empty() ? host.root + "/proc/self" : daemon;
  const std::string who = daemon.empty() ? "a daemon started from here" : "the daemon";
  const std::string limit = Field(process + "/limits", "Max locked memory");
  const char* const remedy =
      "give the daemon LimitMEMLOCK=infinity, `ulimit -l unlimited` or CAP_IPC_LOCK; clients need "
      "none";
  uint64_t capabilities = 0;
  uint64_t bytes = 0;
  if (limit == "unlimited" ||
      (absl::SimpleHexAtoi(Field(process + "/status", "CapEff:"), &capabilities) &&
       (capabilities >> CAP_IPC_LOCK & 1) != 0)) {
    findings.Pass("memlock", "", who + " can pin any amount of host memory");
  } else if (absl::SimpleAtoi(limit, &bytes)) {
    findings.Add(
        {bytes == 0 && !daemon.empty() ? Verdict::kFail : Verdict::kWarn, "memlock", "",
         absl::StrCat(who, " can pin only ", FormatSize(bytes), " of host memory and queues"),
         remedy});
  } else {
    findings.Warn("memlock", "", "cannot read " + process + "/limits", remedy);
  }
}

}  // namespace

void CheckDaemon(const Context& context, const HostInfo& host, Findings& findings) {
  Context impatient = context;
  if (context.timeout == Context().timeout) impatient.timeout = absl::Seconds(10);
  CheckUnits(context, findings);  // First, since a connection starts a stopped service.
  CheckClientSockets(impatient, findings);
  const std::optional<v1::DaemonStatus> daemon = CheckAdminSocket(impatient, findings);
  if (daemon) CheckReadiness(*daemon, findings);
  CheckConfiguration(daemon ? &*daemon : nullptr, findings);
  CheckMemlock(host, daemon ? ProcessOf(*daemon, host) : "", findings);
}

}  // namespace rdmareg::ctl
