#include "deploy/kubernetes/plugin/node.h"

#include <utility>

#include "daemon/support/error.h"
#include "deploy/kubernetes/plugin/daemon_link.h"
#include "deploy/kubernetes/plugin/kubelet/client.h"

namespace rdmareg::plugin {

Node::Node(const Options& options, StateFile file, State state)
    : options_(options),
      file_(std::move(file)),
      allocations_(std::move(state)),
      pods_(options.own_pod, options.grace),
      gpus_(options.grace / 10) {}

void Node::SetClasses(const Classes& classes) {
  absl::MutexLock lock(&mu_);
  allocations_.SetClasses(classes);
}

void Node::Refresh() {
  absl::MutexLock lock(&mu_);
  const absl::Status listed = ReadPods();
  listing_.Note(listed);
  absl::Status served = ReadNics();
  if (served.ok()) served = Publish();
  if (served.ok() && listed.ok()) served = EndGonePods();
  serving_.Note(served);
  const auto now = std::chrono::steady_clock::now();
  if (served.ok()) last_served_ = now;
  if (absl::FromChrono(now - last_served_) < options_.health_grace) return;
  for (Nic& nic : nics_) nic.healthy = false;
}

std::vector<Nic> Node::nics() const {
  absl::MutexLock lock(&mu_);
  return nics_;
}

void Node::NoteFree(const std::string& resource, const DeviceIds& slots) {
  absl::MutexLock lock(&mu_);
  allocations_.NoteFree(resource, slots);
}

absl::StatusOr<std::string> Node::Allocate(const std::string& resource, const DeviceIds& slots) {
  if (slots.empty()) return Error(Reason::kInvalid, "the kubelet asked for no %s", resource);
  absl::MutexLock lock(&mu_);
  const std::string directory = allocations_.Allocate(resource, slots);
  RETURN_IF_ERROR(file_.Save(allocations_.state()));
  // Failing here would end the pod for good, while in Prepare it only waits for the daemon.
  serving_.Note(Publish());
  return options_.runtime_dir + "/tenants/" + directory;
}

absl::Status Node::Prepare(const std::string& resource, const DeviceIds& slots) {
  absl::MutexLock lock(&mu_);
  RETURN_IF_ERROR(ReadPods());
  RETURN_IF_ERROR(allocations_.Start(resource, slots));
  return Publish();
}

absl::Status Node::ReadPods() {
  ASSIGN_OR_RETURN(const kubelet::PodListing listing, kubelet::ListPods(options_.kubelet_dir));
  pods_.Observe(listing, allocations_.Identify(listing.pods));
  gpus_.Observe(allocations_.state(), listing.pods);
  return absl::OkStatus();
}

absl::Status Node::ReadNics() {
  ASSIGN_OR_RETURN(nics_, ListNics(options_.runtime_dir));
  return absl::OkStatus();
}

absl::Status Node::EndGonePods() {
  const std::vector<std::string> gone = pods_.FindGone(allocations_.state(), busy_directories_);
  for (const std::string& pod_id : gone) allocations_.EndPod(pod_id, "its pod has gone");
  return gone.empty() ? absl::OkStatus() : Publish();
}

// The disk comes first: a directory's tenant cannot change, so we must not forget what we declared.
absl::Status Node::Publish() {
  RETURN_IF_ERROR(file_.Save(allocations_.state()));
  ASSIGN_OR_RETURN(const v1::DeclareResponse response,
                   Declare(options_.runtime_dir, allocations_.state(), gpus_));
  const auto& busy = response.directories_with_clients();
  busy_directories_ = {busy.begin(), busy.end()};
  allocations_.Prune({response.tenants_with_names().begin(), response.tenants_with_names().end()});
  return absl::OkStatus();
}

}  // namespace rdmareg::plugin
