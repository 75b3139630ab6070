#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_GPU_HOLDERS_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_GPU_HOLDERS_H_

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "deploy/kubernetes/plugin/slots.h"
#include "deploy/kubernetes/plugin/state.pb.h"

namespace rdmareg::plugin {

// Which pod has which GPU, from the devices of other plugins in the kubelet's listing. Not
// thread-safe.
class GpuHolders {
 public:
  // A listing can catch a pod between getting its GPU and getting our resource. `admission` is how
  // long that is allowed for.
  explicit GpuHolders(absl::Duration admission) : admission_(admission) {}

  void Observe(const State& state, const std::vector<kubelet::Pod>& pods);
  // The GPUs that none of this namespace tenant's pods has, and some other pod does.
  DeviceIds LostBy(const TenantRecord& tenant) const;

 private:
  struct Holder {
    DeviceIds gpus;
    std::set<std::string> our_resources;
    absl::Time since;  // Of the first listing that showed just these.
  };

  const absl::Duration admission_;
  absl::Time listed_;
  std::map<std::pair<std::string, std::string>, Holder> holders_;  // By namespace and pod.
};

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_GPU_HOLDERS_H_
