// Calls to the kubelet. `root` is its directory, usually /var/lib/kubelet. They block for a few
// seconds at most.
#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_KUBELET_CLIENT_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_KUBELET_CLIENT_H_

#include <string>

#include "absl/status/statusor.h"
#include "deploy/kubernetes/plugin/kubelet/types.h"

namespace v1beta1 {
class Offer;
}

namespace rdmareg::kubelet {

// Differs for each socket that is bound at `path`, and is empty if there is none.
std::string SocketIdentity(const std::string& path);

inline std::string PluginSocket(const std::string& root, const std::string& name) {
  return root + "/device-plugins/" + name;
}
inline std::string RegistrationSocket(const std::string& root) {
  return PluginSocket(root, "kubelet.sock");
}

absl::Status Register(const std::string& root, const v1beta1::Offer& offer);
absl::StatusOr<PodListing> ListPods(const std::string& root);

}  // namespace rdmareg::kubelet

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_KUBELET_CLIENT_H_
