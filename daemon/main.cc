#include <CLI/CLI.hpp>
#include <cstdlib>

#include "absl/synchronization/mutex.h"
#include "base/printable.h"
#include "base/version.h"
#include "daemon/service/daemon.h"
#include "daemon/support/log.h"
#include "proto/frames.h"

namespace rdmareg {
namespace {

void DeclareOptions(CLI::App& app, DaemonOptions& options) {
  ConfigSource& config = options.config;
  app.add_option("--config", config.file,
                 absl::StrFormat("The configuration file [%s, if it exists]", kDefaultConfigPath))
      ->type_name("FILE");
  app.add_option("--runtime-dir", options.runtime_dir, "Where the sockets go")
      ->type_name("DIR")
      ->capture_default_str();
  app.add_option("--device", config.devices,
                 "Use only this NIC, or `soft` for a simulated one; may be repeated")
      ->type_name("NAME")
      ->allow_extra_args(false);

  const auto set_level = [&config](const std::string& text) {
    config.log_level = ParseSeverity(text);
    if (!config.log_level)
      throw CLI::ValidationError("--log-level", "expected debug, info, warning or error");
  };
  app.add_option_function<std::string>("--log-level", set_level, "debug, info, warning or error")
      ->type_name("LEVEL");

  const auto set_metrics = [&config](const std::string& text) {
    const absl::StatusOr<ListenAddress> address = ListenAddress::Parse(text);
    if (!address.ok())
      throw CLI::ValidationError("--metrics", Printable(std::string(address.status().message())));
    config.metrics = *address;
  };
  app.add_option_function<std::string>("--metrics", set_metrics,
                                       "Serve Prometheus metrics here, such as 127.0.0.1:9747")
      ->type_name("ADDRESS");
}

int CheckConfig(const std::string& path) {
  const absl::StatusOr<Config> config = LoadConfig(path);
  if (!config.ok()) {
    absl::FPrintF(stderr, "%s\n", Printable(std::string(config.status().message())));
    return EXIT_FAILURE;
  }
  const size_t tenants = config->policy.tenants.size();
  absl::PrintF("%s is valid, and names %d tenant%s.\n", Printable(path), tenants,
               tenants == 1 ? "" : "s");
  return EXIT_SUCCESS;
}

int Serve(const DaemonOptions& options) {
  // Debian builds Abseil with its deadlock detector on, which takes a global lock for every lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  StartBackgroundLog();
  const absl::Status result = RunDaemon(options);
  if (!result.ok()) Log(Severity::kError, "%s", result.message());
  StopBackgroundLog();
  return result.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace rdmareg

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  rdmareg::DaemonOptions options{.runtime_dir = rdmareg::proto::kDefaultRuntimeDirectory};
  CLI::App app("Registers memory with this host's RDMA NICs for unprivileged processes.",
               "rdmaregd");
  app.set_version_flag("--version", "rdmaregd " RDMAREG_RELEASE);
  rdmareg::DeclareOptions(app, options);
  std::string checked;
  const CLI::Option* const check =
      app.add_option("--check-config", checked,
                     "Check this configuration file, or the usual one, and exit")
          ->type_name("[FILE]")
          ->expected(0, 1);
  CLI11_PARSE(app, argc, argv);

  if (check->count() == 0) return rdmareg::Serve(options);
  if (checked.empty()) checked = options.config.file;
  return rdmareg::CheckConfig(checked.empty() ? rdmareg::kDefaultConfigPath : checked);
}
