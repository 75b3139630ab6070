// The checks that need more than a daemon that answers: that it can do its job, and would again
// after a restart.
#include <systemd/sd-bus.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "daemon/ctl/doctor/checks.h"
#include "daemon/ctl/library.h"
#include "daemon/ctl/output.h"
#include "daemon/tenant/accounts.h"
#include "daemon/tenant/config.h"
#include "proto/admin.pb.h"

namespace rdmareg::ctl {
namespace {

// Empty if systemd does not say.
std::string PropertyOf(sd_bus* bus, const char* unit, const char* name) {
  char* path = nullptr;
  char* value = nullptr;
  if (sd_bus_path_encode("/org/freedesktop/systemd1/unit", unit, &path) >= 0) {
    sd_bus_get_property_string(bus, "org.freedesktop.systemd1", path,
                               "org.freedesktop.systemd1.Unit", name, nullptr, &value);
  }
  std::string text = value != nullptr ? value : "";
  std::free(path);
  std::free(value);
  return text;
}

}  // namespace

void CheckUnits(const Context& context, Findings& findings) {
  sd_bus* opened = nullptr;
  if (context.runtime_dir != Context().runtime_dir || sd_booted() <= 0 ||
      sd_bus_open_system(&opened) < 0)
    return;
  const Owned<sd_bus, sd_bus_flush_close_unref> bus(opened);
  for (const char* unit : {"rdmaregd.service", "rdmaregd.socket", "rdmaregd-admin.socket"}) {
    if (PropertyOf(opened, unit, "LoadState") != "loaded") continue;
    const std::string state = PropertyOf(opened, unit, "SubState");
    const std::string remedy = absl::StrCat("see `journalctl -u ", unit, "`");
    if (state.starts_with("auto-restart")) {
      findings.Add(
          {Verdict::kFail, "service", unit, "it has failed, and systemd keeps trying", remedy});
    } else if (state == "failed") {
      findings.Add(
          {Verdict::kFail, "service", unit, "it has failed", remedy + ", and start it again"});
    } else if (state == "dead") {
      findings.Warn("service", unit, "it is stopped", "run `systemctl start rdmaregd`");
    } else {
      findings.Pass("service", unit, "its state is " + state);
    }
  }
}

void CheckReadiness(const v1::DaemonStatus& daemon, Findings& findings) {
  if (daemon.devices() == 0) {
    findings.Add({Verdict::kFail, "service", "daemon", "it is waiting for a NIC",
                  "see the `nics` check, and `rdmaregctl devices` for those that it has skipped"});
  } else if (daemon.draining()) {
    findings.Add({Verdict::kFail, "service", "daemon",
                  "the host is drained, and takes no new clients",
                  "run `rdmaregctl undrain host`"});
  } else if (daemon.binary_replaced()) {
    findings.Warn(
        "service", "daemon", "a newer rdmaregd is waiting for a restart",
        "run `rdmaregctl drain host`, restart the daemon, and run `rdmaregctl undrain host`");
  } else {
    findings.Pass("service", "daemon", "it takes clients on " + Count(daemon.devices(), "device"));
  }
}

void CheckConfiguration(const v1::DaemonStatus* daemon, Findings& findings) {
  const size_t before = findings.all().size();
  if (daemon != nullptr && !daemon->config_error().empty()) {
    // The daemon may be unable to read a file that we can.
    findings.Add({Verdict::kFail, "config", "daemon",
                  "the last reload failed: " + daemon->config_error(),
                  "correct the file, and run `rdmaregctl reload`"});
  }
  const std::string path = daemon != nullptr ? daemon->config_file() : FindDefaultConfig();
  if (path.empty()) return findings.Pass("config", "", "there is no file, so the defaults apply");
  // The daemon may have another working directory than we do, or be in a container.
  if (access(path.c_str(), R_OK) != 0 || !path.starts_with('/')) {
    return findings.Warn("config", "", "cannot read " + path + " from here",
                         "run `rdmaregd --check-config` as root, where the daemon runs");
  }
  absl::StatusOr<Config> config = LoadConfig(path);
  if (!config.ok()) {
    return findings.Add({Verdict::kFail, "config", "", std::string(config.status().message()),
                         "correct it; the daemon cannot start until you do"});
  }
  ResolveAccounts(config->policy);
  for (const Account& account : config->policy.unresolved) {
    findings.Add(
        {Verdict::kFail, "config", "", Describe(account),
         account.lookup_failed
             ? "repair the host's lookup of users and groups; until then the daemon may refuse "
               "users"
             : "correct or remove the name; until then the policy is not what the file says"});
  }
  if (findings.all().size() == before) findings.Pass("config", "", path + " is valid");
}

}  // namespace rdmareg::ctl
