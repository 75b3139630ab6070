#include "deploy/kubernetes/plugin/plugin.h"

#include <csignal>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "base/version.h"
#include "daemon/support/error.h"
#include "daemon/support/file.h"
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

    // Those that go stop serving before the ledger forgets them.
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
      offer.trouble.Note(offer.resource.Offer(SlotsOf(offer.offered, nics)));
    }
  }

 private:
  struct Offer {
    Offer(const Options& options, Node& node, const ResourceClass& first)
        : resource(options.kubelet_dir, first.resource(), "rdmareg-" + first.name() + ".sock",
                   std::make_unique<ClassProvider>(node, first)),
          trouble("offer " + first.resource()) {}

    ResourceClass offered;
    kubelet::Resource resource;
    Trouble trouble;
  };

  const Options& options_;
  Node& node_;
  std::optional<std::string> text_;
  std::map<std::string, Offer> offers_;
};

}  // namespace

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
  Trouble configuring("use the configuration file");
  do {
    configuring.Note(offers.Configure());
    node.Refresh();
    offers.Renew();
  } while (sigtimedwait(&endings, nullptr, &interval) < 0);
  return absl::OkStatus();
}

}  // namespace rdmareg::plugin
