#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "base/printable.h"
#include "base/version.h"
#include "daemon/support/error.h"
#include "daemon/support/file.h"
#include "daemon/support/log.h"
#include "daemon/support/units.h"
#include "deploy/kubernetes/plugin/kubelet/resource.h"
#include "deploy/kubernetes/plugin/node.h"

namespace rdmareg::plugin {
namespace {

class ClassProvider : public kubelet::Provider {
 public:
  ClassProvider(Node& node, const ResourceClass& offered)
      : node_(node), resource_(offered.resource()), path_("/run/rdmareg/" + offered.name()) {}

  DeviceIds Prefer(const DeviceIds& available, const DeviceIds& required, size_t size) override {
    // The required ones are those of this pod's init containers, and count as available too.
    DeviceIds unheld = available;
    std::erase_if(unheld, [&](const std::string& slot) { return required.contains(slot); });
    node_.NoteFree(resource_, unheld);
    return PreferSlots(node_.nics(), available, required, size);
  }
  absl::StatusOr<kubelet::Grant> Allocate(const DeviceIds& ids) override {
    ASSIGN_OR_RETURN(std::string directory, node_.Allocate(resource_, ids));
    return kubelet::Grant{std::move(directory), path_, "RDMAREG_DIR"};
  }
  absl::Status Prepare(const DeviceIds& ids) override { return node_.Prepare(resource_, ids); }

 private:
  Node& node_;
  const std::string resource_;
  const std::string path_;
};

// The classes on offer, which follow the configuration file: a ConfigMap changes under a running
// pod, and restarting that pod could restart the daemon too.
class Offers {
 public:
  Offers(const Options& options, Node& node) : options_(options), node_(node) {}

  // A failure changes nothing.
  absl::Status Configure() {
    std::string text;
    if (!options_.config.empty()) {
      ASSIGN_OR_RETURN(text, ReadFile(options_.config));
    }
    if (text == text_) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Classes classes, ParseClasses(text, options_.config));
    if (std::exchange(text_, text)) Log(Severity::kInfo, "applying the new %s", options_.config);

    // Those that go stop serving before the allocation table forgets them.
    std::map<std::string, Offer> kept;
    for (const ResourceClass& each : classes) kept.insert(offers_.extract(each.resource()));
    offers_ = std::move(kept);
    node_.SetClasses(classes);
    for (const ResourceClass& each : classes) {
      offers_.try_emplace(each.resource(), options_, node_, each).first->second.offered = each;
    }
    return absl::OkStatus();
  }

  void Renew() {
    const std::vector<Nic> nics = node_.nics();
    for (auto& [name, offer] : offers_) {
      offer.failures.Note(offer.resource.Offer(SlotsOf(offer.offered, nics)));
    }
  }

 private:
  struct Offer {
    Offer(const Options& options, Node& node, const ResourceClass& first)
        : resource(options.kubelet_dir, first.resource(), "rdmareg-" + first.name() + ".sock",
                   std::make_unique<ClassProvider>(node, first)),
          failures("offer " + first.resource()) {}

    ResourceClass offered;
    kubelet::Resource resource;
    FailureLog failures;
  };

  const Options& options_;
  Node& node_;
  std::optional<std::string> text_;
  std::map<std::string, Offer> offers_;
};

// Offers each class to the kubelet until SIGTERM or SIGINT. It fails only at the start, and waits
// out a missing daemon or kubelet. Call it before any thread exists.
absl::Status RunPlugin(const Options& options) {
  std::signal(SIGPIPE, SIG_IGN);
  sigset_t endings;
  sigemptyset(&endings);
  for (const int number : {SIGTERM, SIGINT}) sigaddset(&endings, number);
  pthread_sigmask(SIG_BLOCK, &endings, nullptr);

  ASSIGN_OR_RETURN(StateFile file, StateFile::Open(options.state_dir));
  ASSIGN_OR_RETURN(State state, file.Load());
  Node node(options, std::move(file), std::move(state));
  Offers offers(options, node);
  RETURN_IF_ERROR(offers.Configure());
  Log(Severity::kInfo, "rdmareg-device-plugin %s is starting", RDMAREG_RELEASE);

  // The kubelet's listing can only be polled, so the same round looks at everything else.
  const timespec interval = absl::ToTimespec(options.interval);
  FailureLog configuring("use the configuration file");
  do {
    configuring.Note(offers.Configure());
    node.Refresh();
    offers.Renew();
  } while (sigtimedwait(&endings, nullptr, &interval) < 0);
  return absl::OkStatus();
}

absl::Status CheckConfig(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  return ParseClasses(text, path).status();
}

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
  AddDuration(app, "--health-grace", options.health_grace,
              "How long slots stay healthy with no daemon");
}

}  // namespace
}  // namespace rdmareg::plugin

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  rdmareg::plugin::Options options;
  CLI::App app("Offers rdmaregd to the pods of this Kubernetes node.", "rdmareg-device-plugin");
  rdmareg::plugin::DeclareOptions(app, options);
  std::string checked;
  app.add_option("--check-config", checked, "Check this file of classes, and exit")
      ->type_name("FILE");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : 2;
  }

  const absl::Status result =
      checked.empty() ? rdmareg::plugin::RunPlugin(options) : rdmareg::plugin::CheckConfig(checked);
  if (result.ok()) return EXIT_SUCCESS;
  rdmareg::Log(rdmareg::Severity::kError, "%s", result.message());
  return EXIT_FAILURE;
}
