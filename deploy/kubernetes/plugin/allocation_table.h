#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_ALLOCATION_TABLE_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_ALLOCATION_TABLE_H_

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "deploy/kubernetes/plugin/classes.h"
#include "deploy/kubernetes/plugin/slots.h"
#include "deploy/kubernetes/plugin/state.pb.h"

namespace rdmareg::plugin {

// The class of an allocation or tenant in `state`.
const ResourceClass* FindClass(const State& state, const std::string& resource);

// Works out which directory belongs to which pod and tenant. The kubelet never says so outright:
//  - It allocates without naming the pod, and never announces a release.
//  - It lists pods with their slots, but leaves out init containers.
//  - It allocates for all of a pod's containers before it starts one, and gives an init container's
//    slots to that pod's later containers.
//
// Not thread-safe. Apart from the log, it touches only memory.
class AllocationTable {
 public:
  explicit AllocationTable(State state) : state_(std::move(state)) {}

  const State& state() const { return state_; }

  // Tenants that exist keep their scope, and take on the new terms.
  void SetClasses(const Classes& classes);

  // Ends the pods that held these slots and that no listing can show: the only sign of their end.
  void NoteFree(const std::string& resource, const DeviceIds& slots);
  // Returns a new directory. Ends the pods that held these slots before.
  std::string Allocate(const std::string& resource, const DeviceIds& slots);
  // Assigns the tenants of the pods' allocations, and returns those pods' ids. The listing must be
  // newer than the last allocation, or a slot's new directory would go to its old holder.
  std::set<std::string> Identify(const std::vector<kubelet::Pod>& pods);
  // For a container that is about to start, after Identify.
  absl::Status Start(const std::string& resource, const DeviceIds& slots);

  void EndPod(const std::string& pod_id, const char* why);
  // Forgets the tenants without a directory, except namespaces' that are among `with_names`.
  void Prune(const std::set<std::string>& with_names);

 private:
  // The index of the newest allocation of exactly these slots, or -1.
  int Find(const std::string& resource, const DeviceIds& slots) const;
  // Gives that allocation to the pod, with the earlier ones whose slots it took over.
  void Assign(int index, const std::string& pod_id, const Workload& owner);
  void AssignTenant(Allocation& allocation);

  State state_;
};

}  // namespace rdmareg::plugin

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_ALLOCATION_TABLE_H_
