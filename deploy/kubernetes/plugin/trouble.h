#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_TROUBLE_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_TROUBLE_H_

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "daemon/support/log.h"

namespace rdmareg::plugin {

// For a step that is repeated all the time: logs when it starts to fail and when it recovers.
class Trouble {
 public:
  explicit Trouble(std::string step) : step_(std::move(step)) {}

  void Note(const absl::Status& result) {
    if (std::exchange(last_, result) == result) return;
    if (result.ok()) return Log(Severity::kInfo, "can %s again", step_);
    Log(Severity::kWarning, "cannot %s: %s", step_, result.message());
  }

 private:
  std::string step_;
  absl::Status last_;
};

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_TROUBLE_H_
