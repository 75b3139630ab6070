#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_NODE_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_NODE_H_

#include <chrono>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "daemon/support/log.h"
#include "deploy/kubernetes/plugin/allocation_table.h"
#include "deploy/kubernetes/plugin/gpu_holders.h"
#include "deploy/kubernetes/plugin/pod_tracker.h"
#include "deploy/kubernetes/plugin/state_file.h"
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
  absl::Duration health_grace = absl::Seconds(30);
};

// For a step that is repeated all the time: logs when it starts to fail and when it recovers.
class FailureLog {
 public:
  explicit FailureLog(std::string step) : step_(std::move(step)) {}

  void Note(const absl::Status& result) {
    if (std::exchange(last_, result) == result) return;
    if (result.ok()) return Log(Severity::kInfo, "can %s again", step_);
    Log(Severity::kWarning, "cannot %s: %s", step_, result.message());
  }

 private:
  std::string step_;
  absl::Status last_;
};

// Carries what the kubelet says into the allocation table, and that to the disk and the daemon.
//
// Thread-safe. Every method may block: the lock is held through the calls to both sides, so that no
// listing is older than an allocation, and no declaration overtakes a newer one.
class Node {
 public:
  Node(const Options& options, StateFile file, State state);

  void SetClasses(const Classes& classes) ABSL_LOCKS_EXCLUDED(mu_);
  // Catches up with the kubelet and the daemon, either of which may be away or have restarted.
  void Refresh() ABSL_LOCKS_EXCLUDED(mu_);
  // As of the last Refresh. While the daemon is away they keep their health for `health_grace`, and
  // are then unhealthy: the kubelet rejects a pod for good if it finds no healthy slot.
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
  absl::Status EndGonePods() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Publish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Options options_;
  mutable absl::Mutex mu_;
  StateFile file_ ABSL_GUARDED_BY(mu_);
  AllocationTable allocations_ ABSL_GUARDED_BY(mu_);
  PodTracker pods_ ABSL_GUARDED_BY(mu_);
  GpuHolders gpus_ ABSL_GUARDED_BY(mu_);
  std::vector<Nic> nics_ ABSL_GUARDED_BY(mu_);
  std::chrono::steady_clock::time_point last_served_ ABSL_GUARDED_BY(mu_);
  std::set<std::string> busy_directories_ ABSL_GUARDED_BY(mu_);
  FailureLog listing_ ABSL_GUARDED_BY(mu_){"list the pods"};
  FailureLog serving_ ABSL_GUARDED_BY(mu_){"serve pods"};
};

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_NODE_H_
