#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_KUBELET_RESOURCE_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_KUBELET_RESOURCE_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "deploy/kubernetes/plugin/kubelet/types.h"

namespace rdmareg::kubelet {

// One extended resource, offered to the kubelet on a socket of its own. For one thread only; the
// provider is called on others. Destruction waits for the calls in progress.
class Resource {
 public:
  // `root` is the kubelet's directory, and `socket` a file name.
  Resource(std::string root, std::string name, std::string socket,
           std::unique_ptr<Provider> provider);
  ~Resource();

  // Tells the kubelet if the devices have changed, and registers if it does not know of us. Call it
  // regularly: a kubelet that starts removes every plugin's socket and tells nobody.
  absl::Status Offer(const std::vector<Device>& devices);

 private:
  class Server;

  const std::string root_;
  const std::string name_;
  const std::string socket_;
  const std::unique_ptr<Provider> provider_;
  std::unique_ptr<Server> server_;
  std::string registered_with_;  // The identity of that kubelet's socket.
  absl::Time registered_at_;
};

}  // namespace rdmareg::kubelet

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_KUBELET_RESOURCE_H_
