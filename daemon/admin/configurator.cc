#include "daemon/admin/configurator.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/strip.h"
#include "absl/synchronization/notification.h"
#include "daemon/admin/metrics.h"
#include "daemon/session/host.h"
#include "daemon/support/error.h"
#include "daemon/tenant/accounts.h"

namespace rdmareg {
namespace {

constexpr absl::Duration kLookupPatience = absl::Seconds(10);
constexpr std::chrono::seconds kLongestLookupPause(30);

// Not errors: one file may serve hosts with different NICs, and a NIC may come later.
std::vector<std::string> WarnOfAbsentDevices(const Config& config, const DeviceSet& present) {
  const Policy& policy = config.policy;
  std::set<std::string> absent(policy.defaults.devices.begin(), policy.defaults.devices.end());
  for (const auto& [memory, device] : config.default_devices) absent.insert(device);
  for (const TenantRule& rule : policy.tenants) {
    absent.insert(rule.policy.devices.begin(), rule.policy.devices.end());
  }
  for (const auto& device : present.devices()) {
    std::erase_if(absent, [&](const auto& pattern) {
      return MatchesPattern(std::string(absl::StripPrefix(pattern, "^")), device->name());
    });
  }

  std::vector<std::string> warnings;
  warnings.reserve(absent.size());
  for (const std::string& name : absent) {
    warnings.push_back(
        absl::StrFormat("the configuration names the device %s, which is not in use here%s", name,
                        name.find_first_of(":{") != std::string::npos
                            ? "; write it like mlx5_0 or mlx5_[0-3], with no port"
                            : ""));
  }
  return warnings;
}

// A file that was cut short is valid too, and would lift limits unnoticed.
void WarnOfRemovedTenants(const Policy& before, const Policy& after,
                          std::vector<std::string>& warnings) {
  std::set<std::string> removed;
  for (const TenantRule& rule : before.tenants) removed.insert(rule.name);
  for (const TenantRule& rule : after.tenants) removed.erase(rule.name);
  for (const std::string& name : removed) {
    warnings.push_back(absl::StrFormat(
        "tenant %s is no longer in the file; its clients and names stay, under its old limits",
        name));
  }
}

std::vector<std::string> WarnOfAccounts(const Policy& policy) {
  std::vector<std::string> warnings;
  warnings.reserve(policy.unresolved.size());
  for (const Account& account : policy.unresolved) {
    warnings.push_back(Describe(account) +
                       (account.lookup_failed
                            ? "; whoever it might cover is refused until a lookup succeeds"
                            : "; it is left out, and will be looked up again"));
  }
  return warnings;
}

void LogWarnings(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) LogText(Severity::kWarning, warning);
}

}  // namespace

std::string ConfigSource::Path() const { return file.empty() ? FindDefaultConfig() : file; }

absl::StatusOr<Config> ConfigSource::Load() const {
  const std::string path = Path();
  ASSIGN_OR_RETURN(Config config, path.empty() ? Config() : LoadConfig(path));
  if (!devices.empty()) config.devices = devices;
  if (log_level) config.log_level = *log_level;
  if (metrics || metrics_off) config.metrics = metrics;
  return config;
}

Configurator::Configurator(Host& host, ConfigSource source,
                           std::function<absl::Status()> follow_policy)
    : host_(host),
      source_(std::move(source)),
      follow_policy_(std::move(follow_policy)),
      report_{.file = source_.Path()} {}

Configurator::~Configurator() = default;

absl::Status Configurator::Start(const Config& config) {
  const auto looked_up = std::make_shared<absl::Notification>();
  workers_.Post([this, looked_up] {
    LookUpAccounts(std::chrono::seconds(1));
    looked_up->Notify();
  });
  if (!looked_up->WaitForNotificationWithTimeout(kLookupPatience)) {
    LogWarnings(WarnOfAccounts(config.policy));
  }

  absl::MutexLock reloading(&reloading_);
  {
    absl::MutexLock lock(&mu_);
    report_.files = config.files;
  }
  devices_ = config.devices;
  host_.transfers.threads().set_limit(config.ring_threads);
  LogWarnings(WarnOfAbsentDevices(config, host_.devices));
  return ServeMetrics(config.metrics);
}

absl::StatusOr<std::vector<std::string>> Configurator::Reload() {
  absl::MutexLock reloading(&reloading_);
  const absl::StatusOr<std::vector<std::string>> warnings = Apply();
  {
    absl::MutexLock lock(&mu_);
    report_.error = std::string(warnings.status().message());
  }
  if (!warnings.ok()) {
    const absl::Status failure = WithContext(warnings.status(), "the running policy stays");
    LogText(Severity::kError, std::string(failure.message()));
    return failure;
  }
  const LogField fields[] = {{"event", "operator"}, {"action", "reload"}, {"file", report().file}};
  LogAudit(fields);
  LogWarnings(*warnings);
  return warnings;
}

void Configurator::LookUpAccounts(std::chrono::seconds pause) {
  const std::shared_ptr<const Policy> before = host_.tenants.policy();
  if (before->unresolved.empty()) return;
  Policy after = *before;
  ResolveAccounts(after);  // With no lock, so that a reload can remove a name whose lookup hangs.

  absl::MutexLock lock(&reloading_);
  const std::vector<std::string> warnings = WarnOfAccounts(after);
  if (host_.tenants.policy() == before && warnings != WarnOfAccounts(*before)) {
    LogWarnings(warnings);
    host_.tenants.SetPolicy(std::move(after));
  }
  host_.loop.Post([this, pause] {
    host_.loop.After(pause, [this, next = std::min(2 * pause, kLongestLookupPause)] {
      workers_.Post([this, next] { LookUpAccounts(next); });
    });
  });
}

void Configurator::ReloadInBackground() {
  workers_.Post([this] { Reload().IgnoreError(); });
}

Configurator::Report Configurator::report() const {
  absl::MutexLock lock(&mu_);
  return report_;
}

absl::StatusOr<std::vector<std::string>> Configurator::Apply() {
  // Once there has been a file, its absence is an error: its limits must not silently go with it.
  ConfigSource source = source_;
  source.file = report().file;
  source.file = source.Path();
  ASSIGN_OR_RETURN(Config config, source.Load());
  // Unlike a start, a reload can be refused at no cost. A misspelt name, or a directory server that
  // is away, must not move anybody out of their tenant.
  ResolveAccounts(config.policy);
  RETURN_IF_ERROR(CheckResolved(config.policy, host_.tenants.policy()->unresolved));

  const std::optional<ListenAddress> before = metrics_address_;
  if (absl::Status served = ServeMetrics(config.metrics); !served.ok()) {
    ServeMetrics(before).IgnoreError();
    return served;
  }

  std::vector<std::string> warnings = WarnOfAbsentDevices(config, host_.devices);
  for (std::string& warning : WarnOfAccounts(config.policy)) warnings.push_back(std::move(warning));
  WarnOfRemovedTenants(*host_.tenants.policy(), config.policy, warnings);
  if (config.devices != devices_)
    warnings.emplace_back("daemon.devices takes effect at the next restart");
  SetLogLevel(config.log_level);
  host_.transfers.threads().set_limit(config.ring_threads);
  host_.tenants.SetPolicy(std::move(config.policy));
  if (const absl::Status followed = host_.loop.Call(follow_policy_); !followed.ok()) {
    warnings.emplace_back(followed.message());
  }
  absl::MutexLock lock(&mu_);
  report_.file = source.file;
  report_.files = config.files;
  return warnings;
}

absl::Status Configurator::ServeMetrics(const std::optional<ListenAddress>& address) {
  if (address == metrics_address_) return absl::OkStatus();
  // The old server goes first, since the new one may want its port.
  metrics_.reset();
  metrics_address_.reset();
  absl::StatusOr<std::unique_ptr<MetricsServer>> started = nullptr;
  if (address)
    started = MetricsServer::Start(host_, *address, [this] { return report().error.empty(); });
  if (started.ok()) {
    metrics_.swap(*started);
    metrics_address_ = address;
  }
  absl::MutexLock lock(&mu_);
  report_.metrics_address = metrics_ ? metrics_->address().ToString() : "";
  return started.status();
}

}  // namespace rdmareg
