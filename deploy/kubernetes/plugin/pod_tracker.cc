#include "deploy/kubernetes/plugin/pod_tracker.h"

#include "absl/algorithm/container.h"
#include "absl/time/clock.h"

namespace rdmareg::plugin {

void PodTracker::Observe(const kubelet::PodListing& listing, std::set<std::string> listed) {
  if (std::exchange(kubelet_, listing.kubelet) != listing.kubelet) last_seen_.clear();
  // A kubelet that knows of our own pod has heard from the API server.
  const auto ours = [&](const auto& pod) { return pod.name_space + "/" + pod.name == own_pod_; };
  informed_ = own_pod_.empty() || absl::c_any_of(listing.pods, ours);
  listed_ = std::move(listed);
  for (const std::string& pod_id : listed_) {
    last_seen_[pod_id] = {.by_this_kubelet = true, .last = absl::Now()};
  }
}

std::vector<std::string> PodTracker::FindGone(const State& state,
                                              const std::set<std::string>& busy) {
  std::map<std::string, bool> has_clients;  // Of each pod that a listing has ever shown.
  for (const Allocation& allocation : state.allocations()) {
    if (allocation.owner().pod().empty()) continue;
    has_clients[allocation.pod_id()] |= busy.contains(allocation.directory());
  }
  std::erase_if(last_seen_, [&](const auto& entry) { return !has_clients.contains(entry.first); });

  const absl::Time now = absl::Now();
  std::vector<std::string> gone;
  for (const auto& [pod_id, alive] : has_clients) {
    if (listed_.contains(pod_id)) continue;
    LastSeen& seen = last_seen_.try_emplace(pod_id, LastSeen{.last = now}).first->second;
    if (!seen.by_this_kubelet && !informed_) seen.last = now;
    const bool overdue = now - seen.last > grace_;
    // A kubelet that knew the pod has dropped it. One that never did needs both other signs.
    if (seen.by_this_kubelet ? !alive || overdue : !alive && overdue) gone.push_back(pod_id);
  }
  return gone;
}

}  // namespace rdmareg::plugin
