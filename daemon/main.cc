#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <cstdlib>

#include "absl/synchronization/mutex.h"
#include "base/version.h"
#include "daemon/service/daemon.h"
#include "daemon/support/log.h"
#include "proto/frames.h"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  rdmareg::DaemonOptions options{.runtime_dir = rdmareg::proto::kDefaultRuntimeDirectory};
  CLI::App app("Registers memory with this host's RDMA NICs for unprivileged processes.",
               "rdmaregd");
  app.set_version_flag("--version", "rdmaregd " RDMAREG_RELEASE);
  app.add_option("--config", options.config, "The policy file")->type_name("FILE");
  app.add_option("--runtime-dir", options.runtime_dir, "Where the sockets go")
      ->type_name("DIR")
      ->capture_default_str();
  app.add_option("--device", options.devices,
                 "Use only this NIC, or `soft` for a simulated one; may be repeated")
      ->type_name("NAME")
      ->allow_extra_args(false);
  CLI11_PARSE(app, argc, argv);

  // Debian builds Abseil with its deadlock detector on, which takes a global lock for every lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  spdlog::set_default_logger(spdlog::stderr_logger_mt("rdmaregd"));
  const absl::Status result = rdmareg::RunDaemon(options);
  if (result.ok()) return EXIT_SUCCESS;
  rdmareg::Log(rdmareg::Severity::kError, "%s", result.message());
  return EXIT_FAILURE;
}
