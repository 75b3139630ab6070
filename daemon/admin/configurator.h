#ifndef RDMAREG_DAEMON_ADMIN_CONFIGURATOR_H_
#define RDMAREG_DAEMON_ADMIN_CONFIGURATOR_H_

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/tenant/config.h"
#include "daemon/tenant/workers.h"

namespace rdmareg {

struct Host;
class MetricsServer;

// Where the configuration comes from. What the command line sets wins over the file.
struct ConfigSource {
  // `file`, else the default one if that exists, else "".
  std::string Path() const;
  // May block.
  absl::StatusOr<Config> Load() const;

  std::string file;
  std::vector<std::string> devices;
  std::optional<Severity> log_level;
  std::optional<ListenAddress> metrics;
  bool metrics_off = false;
};

// Keeps the running daemon in line with its configuration. Thread-safe.
class Configurator {
 public:
  struct Report {
    std::string file;                // Empty if there is none.
    std::vector<std::string> files;  // With those of conf.d.
    std::string error;               // Why the last reload failed, or empty.
    std::string metrics_address;     // Empty if they are off.
  };

  // `follow_policy` is called on the event loop after each change of policy.
  Configurator(Host& host, ConfigSource source, std::function<absl::Status()> follow_policy);
  ~Configurator();

  // Call it once, with the configuration that the host was made from. It waits a few seconds
  // for users and groups to be looked up, and goes on looking for those that are not found.
  absl::Status Start(const Config& config) ABSL_LOCKS_EXCLUDED(reloading_);

  // Returns warnings, and logs the result too. A failure changes nothing. May block, and waits for
  // the event loop.
  absl::StatusOr<std::vector<std::string>> Reload() ABSL_LOCKS_EXCLUDED(reloading_);
  void ReloadInBackground();

  // Never blocks.
  Report report() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::StatusOr<std::vector<std::string>> Apply() ABSL_EXCLUSIVE_LOCKS_REQUIRED(reloading_);
  // May block. Has itself called again after `pause` while any are left.
  void LookUpAccounts(std::chrono::seconds pause) ABSL_LOCKS_EXCLUDED(reloading_);
  absl::Status ServeMetrics(const std::optional<ListenAddress>& address)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(reloading_);

  Host& host_;
  const ConfigSource source_;
  const std::function<absl::Status()> follow_policy_;
  Workers workers_;

  mutable absl::Mutex mu_;
  Report report_ ABSL_GUARDED_BY(mu_);

  // Held for the whole of a reload, so only reloads take it.
  absl::Mutex reloading_ ABSL_ACQUIRED_BEFORE(mu_);
  std::vector<std::string> devices_ ABSL_GUARDED_BY(reloading_);
  std::optional<ListenAddress> metrics_address_ ABSL_GUARDED_BY(reloading_);
  std::unique_ptr<MetricsServer> metrics_ ABSL_GUARDED_BY(reloading_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_CONFIGURATOR_H_
