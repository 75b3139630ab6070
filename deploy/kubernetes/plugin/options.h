#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_OPTIONS_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_OPTIONS_H_

#include <string>

#include "absl/time/time.h"
#include "proto/frames.h"

namespace rdmareg::plugin {

struct Options {
  std::string config;  // Empty if there is no file.
  // Absolute, and the same for us as on the host: the kubelet mounts parts of it.
  std::string runtime_dir = proto::kDefaultRuntimeDirectory;
  std::string kubelet_dir = "/var/lib/kubelet";
  std::string state_dir = "/var/lib/rdmareg-device-plugin";
  std::string own_pod;  // "NAMESPACE/NAME", or empty.
  absl::Duration interval = absl::Seconds(1);
  absl::Duration grace = absl::Seconds(30);
};

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_OPTIONS_H_
