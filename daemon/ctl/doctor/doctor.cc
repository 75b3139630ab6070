// rdmaregctl doctor.
#include <array>
#include <nlohmann/json.hpp>

#include "absl/algorithm/container.h"
#include "daemon/ctl/command.h"
#include "daemon/ctl/doctor/checks.h"
#include "daemon/ctl/output.h"
#include "daemon/ctl/table.h"
#include "daemon/device/verbs/verbs_source.h"
#include "daemon/support/error.h"
#include "daemon/tenant/config.h"

namespace rdmareg::ctl {
namespace {

const char* NameOf(Verdict verdict) {
  constexpr std::array kNames = {"pass", "warn", "fail"};
  return kNames[static_cast<size_t>(verdict)];
}

nlohmann::ordered_json ToJson(const Findings& findings, bool ok) {
  nlohmann::ordered_json report = {{"ok", ok}};
  for (const Finding& finding : findings.all()) {
    report["checks"].push_back({{"id", finding.id},
                                {"subject", finding.subject},
                                {"status", NameOf(finding.verdict)},
                                {"message", finding.message},
                                {"remedy", finding.remedy}});
  }
  return report;
}

std::string Render(const Findings& findings) {
  Table table({"", "", ""});
  for (const Finding& f : findings.all()) {
    table.Add(NameOf(f.verdict), f.id,
              absl::StrCat(f.subject, f.subject.empty() ? "" : ": ", f.message,
                           f.remedy.empty() ? "" : ". Remedy: ", f.remedy));
  }
  return table.ToString();
}

absl::Status Examine(const Context& context, const std::string& root) {
  HostInfo host{root, ListPciDevices(root), VerbsSource({}, root).Scan()};
  if (const absl::StatusOr<Config> config = LoadConfig(root + kDefaultConfigPath); config.ok()) {
    host.traffic_class = config->policy.defaults.traffic_class.preset.value_or(0);
  }
  Findings findings;
  CheckNics(host, findings);
  CheckGpus(host, findings);
  CheckPciPaths(host, findings);
  CheckHardware(host, findings);
  CheckDaemon(context, host, findings);

  const auto failures = absl::c_count_if(
      findings.all(), [](const Finding& f) { return f.verdict == Verdict::kFail; });
  context.json ? PrintJson(ToJson(findings, failures == 0)) : Print(Render(findings));
  if (failures == 0) return absl::OkStatus();
  return Error(Reason::kUnavailable, "%s failed", Count(failures, "check"));
}

}  // namespace

void AddDoctor(Command root) {
  const auto host_root = std::make_shared<std::string>();
  root.Add("doctor", "Check that this host is fit for RDMA and GPU memory; needs no daemon",
           [host_root](const Context& context) { return Examine(context, *host_root); })
      .Option("--root", *host_root, "Read sys and proc below this directory");
}

}  // namespace rdmareg::ctl
