#include "deploy/kubernetes/plugin/slots.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "daemon/tenant/policy.h"

namespace rdmareg::plugin {

std::vector<kubelet::Device> SlotsOf(const ResourceClass& offered, const std::vector<Nic>& nics) {
  const auto& allowed = offered.terms().devices();
  std::vector<kubelet::Device> slots;
  for (const Nic& nic : nics) {
    const auto matches = [&](const std::string& pattern) {
      return MatchesPattern(pattern, nic.name);
    };
    if (!allowed.empty() && absl::c_none_of(allowed, matches)) continue;
    for (uint32_t number = 0; number < offered.slots_per_nic(); ++number) {
      slots.push_back({absl::StrCat(nic.name, "-", number), nic.healthy, nic.numa_node});
    }
  }
  return slots;
}

std::string NicOf(const std::string& slot) { return slot.substr(0, slot.rfind('-')); }

DeviceIds PreferSlots(const std::vector<Nic>& nics, const DeviceIds& available,
                      const DeviceIds& required, size_t size) {
  std::map<std::string, int> node_of;
  for (const Nic& nic : nics) node_of[nic.name] = nic.numa_node;
  std::map<std::string, DeviceIds> free;
  for (const std::string& slot : available) {
    if (!required.contains(slot)) free[NicOf(slot)].insert(slot);
  }

  DeviceIds chosen;
  std::map<std::string, int> uses;
  std::set<int> nodes;
  const auto choose = [&](const std::string& slot) {
    chosen.insert(slot);
    ++uses[NicOf(slot)];
    nodes.insert(node_of[NicOf(slot)]);
  };
  const auto merit = [&](const auto& entry) {
    return std::tuple(-uses[entry.first], nodes.contains(node_of[entry.first]),
                      entry.second.size());
  };
  absl::c_for_each(required, choose);
  while (chosen.size() < size && !free.empty()) {
    const auto best = std::max_element(free.begin(), free.end(), [&](const auto& a, const auto& b) {
      return merit(a) < merit(b);
    });
    choose(best->second.extract(best->second.begin()).value());
    if (best->second.empty()) free.erase(best);
  }
  return chosen;
}

}  // namespace rdmareg::plugin
