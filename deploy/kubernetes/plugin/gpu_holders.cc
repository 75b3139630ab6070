#include "deploy/kubernetes/plugin/gpu_holders.h"

#include "absl/time/clock.h"
#include "deploy/kubernetes/plugin/allocation_table.h"

namespace rdmareg::plugin {

void GpuHolders::Observe(const State& state, const std::vector<kubelet::Pod>& pods) {
  const auto earlier = std::exchange(holders_, {});
  listed_ = absl::Now();
  for (const kubelet::Pod& pod : pods) {
    const std::pair key(pod.name_space, pod.name);
    Holder& holder = holders_[key];
    for (const kubelet::Container& container : pod.containers) {
      for (const auto& [resource, ids] : container.devices) {
        if (FindClass(state, resource) != nullptr) {
          holder.our_resources.insert(resource);
          continue;
        }
        // NVIDIA's ids are UUIDs, with "::N" added when a GPU is shared. AMD's are PCI addresses.
        for (const std::string& id : ids) holder.gpus.insert(id.substr(0, id.find("::")));
      }
    }
    const auto known = earlier.find(key);
    const bool same = known != earlier.end() && known->second.gpus == holder.gpus &&
                      known->second.our_resources == holder.our_resources;
    holder.since = same ? known->second.since : listed_;
  }
}

DeviceIds GpuHolders::LostBy(const TenantRecord& tenant) const {
  DeviceIds inside;
  DeviceIds outside;
  for (const auto& [key, holder] : holders_) {
    const bool member =
        key.first == tenant.owner().namespace_() &&
        (holder.our_resources.contains(tenant.resource()) || listed_ - holder.since < admission_);
    (member ? inside : outside).insert(holder.gpus.begin(), holder.gpus.end());
  }
  std::erase_if(outside, [&](const std::string& id) { return inside.contains(id); });
  return outside;
}

}  // namespace rdmareg::plugin
