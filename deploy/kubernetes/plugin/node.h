#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_NODE_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_NODE_H_

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "deploy/kubernetes/plugin/departures.h"
#include "deploy/kubernetes/plugin/gpu_holders.h"
#include "deploy/kubernetes/plugin/ledger.h"
#include "deploy/kubernetes/plugin/options.h"
#include "deploy/kubernetes/plugin/state_file.h"
#include "deploy/kubernetes/plugin/trouble.h"

namespace rdmareg::plugin {

// Carries what the kubelet says into the ledger, and the ledger to the disk and the daemon.
//
// Thread-safe. Every method may block: the lock is held through the calls to both sides, so that no
// listing is older than an allocation, and no declaration overtakes a newer one.
class Node {
 public:
  Node(const Options& options, StateFile file, State state);

  void SetClasses(const Classes& classes) ABSL_LOCKS_EXCLUDED(mu_);
  // Catches up with the kubelet and the daemon, either of which may be away or have restarted.
  void Refresh() ABSL_LOCKS_EXCLUDED(mu_);
  // As of the last Refresh. While the daemon is away, they are all unhealthy.
  std::vector<Nic> nics() const ABSL_LOCKS_EXCLUDED(mu_);

  // Learns that no pod has these slots.
  void NoteFree(const std::string& resource, const DeviceIds& slots) ABSL_LOCKS_EXCLUDED(mu_);
  // Returns the host's path of a new socket directory.
  absl::StatusOr<std::string> Allocate(const std::string& resource, const DeviceIds& slots)
      ABSL_LOCKS_EXCLUDED(mu_);
  // Succeeds once the container's directory exists and has its tenant.
  absl::Status Prepare(const std::string& resource, const DeviceIds& slots)
      ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Status ReadPods() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status ReadNics() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status EndDeparted() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Publish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Options options_;
  mutable absl::Mutex mu_;
  StateFile file_ ABSL_GUARDED_BY(mu_);
  Ledger ledger_ ABSL_GUARDED_BY(mu_);
  Departures departures_ ABSL_GUARDED_BY(mu_);
  GpuHolders gpus_ ABSL_GUARDED_BY(mu_);
  std::vector<Nic> nics_ ABSL_GUARDED_BY(mu_);
  std::set<std::string> busy_directories_ ABSL_GUARDED_BY(mu_);
  Trouble listing_ ABSL_GUARDED_BY(mu_){"list the pods"};
  Trouble serving_ ABSL_GUARDED_BY(mu_){"serve pods"};
};

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_NODE_H_
