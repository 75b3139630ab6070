#include <CLI/CLI.hpp>
#include <cstdlib>

#include "base/printable.h"
#include "base/version.h"
#include "daemon/support/log.h"
#include "daemon/support/units.h"
#include "deploy/kubernetes/plugin/plugin.h"

namespace rdmareg::plugin {
namespace {

void AddDirectory(CLI::App& app, const char* name, std::string& path, const char* help) {
  app.add_option(name, path, help)
      ->type_name("DIR")
      ->capture_default_str()
      ->check([](const std::string& text) {
        return text.starts_with('/') ? "" : "expected an absolute path";
      });
}

void AddDuration(CLI::App& app, const char* name, absl::Duration& value, const char* help) {
  const auto assign = [name, &value](const std::string& text) {
    value = ParseDuration(text).value_or(absl::ZeroDuration());
    if (value > absl::ZeroDuration()) return;
    throw CLI::ValidationError(name, "expected a duration such as 30s, not " + Printable(text));
  };
  app.add_option_function<std::string>(name, assign, help)
      ->type_name("DURATION")
      ->default_str(absl::FormatDuration(value));
}

void DeclareOptions(CLI::App& app, Options& options) {
  app.set_version_flag("--version", "rdmareg-device-plugin " RDMAREG_RELEASE);
  app.add_option("--config", options.config, "The resource classes; changes apply at once")
      ->type_name("FILE");
  AddDirectory(app, "--runtime-dir", options.runtime_dir, "The daemon's directory on the host");
  AddDirectory(app, "--kubelet-dir", options.kubelet_dir,
               "Where the kubelet's device-plugins and pod-resources are");
  AddDirectory(app, "--state-dir", options.state_dir, "Where the record of allocations is kept");
  app.add_option("--own-pod", options.own_pod, "The pod in which the plugin runs")
      ->type_name("NAMESPACE/NAME");
  AddDuration(app, "--interval", options.interval, "How often to look at pods and health");
  AddDuration(app, "--grace", options.grace, "How long to wait for a pod that may have gone");
}

}  // namespace
}  // namespace rdmareg::plugin

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  rdmareg::plugin::Options options;
  CLI::App app("Offers rdmaregd to the pods of this Kubernetes node.", "rdmareg-device-plugin");
  rdmareg::plugin::DeclareOptions(app, options);
  CLI11_PARSE(app, argc, argv);

  const absl::Status result = rdmareg::plugin::RunPlugin(options);
  if (result.ok()) return EXIT_SUCCESS;
  rdmareg::Log(rdmareg::Severity::kError, "%s", result.message());
  return EXIT_FAILURE;
}
