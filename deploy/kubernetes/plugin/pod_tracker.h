#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_POD_TRACKER_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_POD_TRACKER_H_

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "deploy/kubernetes/plugin/kubelet/types.h"
#include "deploy/kubernetes/plugin/state.pb.h"

namespace rdmareg::plugin {

// Decides when a pod that is missing from the kubelet's listing has gone. It may not have: a
// restarted kubelet lists no pod until it reaches the API server, and a pod deleted by force
// disappears before its processes have ended. Not thread-safe.
class PodTracker {
 public:
  // `own_pod` is "NAMESPACE/NAME", or empty if the plugin does not run in one.
  PodTracker(std::string own_pod, absl::Duration grace)
      : own_pod_(std::move(own_pod)), grace_(grace) {}

  // `listed` are the ids of the pods in the listing.
  void Observe(const kubelet::PodListing& listing, std::set<std::string> listed);
  // Returns the ids of the pods that have gone. `busy` are the directories through which a client
  // is connected, as seen after that listing.
  std::vector<std::string> FindGone(const State& state, const std::set<std::string>& busy);

 private:
  struct LastSeen {
    bool by_this_kubelet = false;
    absl::Time last;  // Or when we began to miss it.
  };

  const std::string own_pod_;
  const absl::Duration grace_;
  std::string kubelet_;
  bool informed_ = false;
  std::set<std::string> listed_;
  std::map<std::string, LastSeen> last_seen_;
};

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_POD_TRACKER_H_
