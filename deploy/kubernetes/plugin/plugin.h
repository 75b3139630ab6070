#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_PLUGIN_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_PLUGIN_H_

#include "absl/status/status.h"
#include "deploy/kubernetes/plugin/options.h"

namespace rdmareg::plugin {

// Offers each class to the kubelet until SIGTERM or SIGINT. It fails only at the start, and waits
// out a missing daemon or kubelet. Call it before any thread exists.
absl::Status RunPlugin(const Options& options);

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_PLUGIN_H_
