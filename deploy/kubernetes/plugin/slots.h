// A slot is what the kubelet counts as a device: one share of a class, on one NIC. Its id is the
// NIC's name, a dash and a number.
#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_SLOTS_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_SLOTS_H_

#include <string>
#include <vector>

#include "deploy/kubernetes/plugin/kubelet/types.h"
#include "deploy/kubernetes/plugin/state.pb.h"

namespace rdmareg::plugin {

using kubelet::DeviceIds;

struct Nic {
  std::string name;
  bool healthy = false;
  int numa_node = -1;
};

std::vector<kubelet::Device> SlotsOf(const ResourceClass& offered, const std::vector<Nic>& nics);
std::string NicOf(const std::string& slot);

// Spreads one container's slots over NICs, those of one NUMA node first, and spreads containers by
// starting at the NIC with the most slots free.
DeviceIds PreferSlots(const std::vector<Nic>& nics, const DeviceIds& available,
                      const DeviceIds& required, size_t size);

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_SLOTS_H_
