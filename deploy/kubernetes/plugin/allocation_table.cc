#include "deploy/kubernetes/plugin/allocation_table.h"

#include <algorithm>
#include <map>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "daemon/support/error.h"
#include "daemon/support/log.h"
#include "daemon/support/random.h"

namespace rdmareg::plugin {
namespace {

// One pod's allocations follow each other within this time.
constexpr int64_t kAdmissionSeconds = 120;

template <typename T, typename Predicate>
void EraseIf(google::protobuf::RepeatedPtrField<T>& items, Predicate predicate) {
  items.erase(std::remove_if(items.begin(), items.end(), predicate), items.end());
}

DeviceIds SlotsOf(const Allocation& allocation) {
  return {allocation.slots().begin(), allocation.slots().end()};
}

bool Overlaps(const Allocation& allocation, const std::string& resource, const DeviceIds& slots) {
  return allocation.resource() == resource &&
         absl::c_any_of(allocation.slots(), [&](const auto& slot) { return slots.contains(slot); });
}

std::string NewPodId() { return absl::StrFormat("%012x", SecureRandom() >> 16); }

TenantRecord TenantOf(const Allocation& allocation, const ResourceClass& given) {
  TenantRecord tenant;
  tenant.set_resource(given.resource());
  Workload& owner = *tenant.mutable_owner() = allocation.owner();
  const bool anonymous = owner.namespace_().empty();
  tenant.set_scope(anonymous && given.scope() == NAMESPACE ? POD : given.scope());
  if (tenant.scope() != CONTAINER) owner.clear_container();
  if (tenant.scope() == NAMESPACE) owner.clear_pod();

  std::string name = "k8s:" + given.name();
  for (const std::string* part : {&owner.namespace_(), &owner.pod(), &owner.container()}) {
    if (!part->empty()) absl::StrAppend(&name, "/", *part);
  }
  if (tenant.scope() == POD) absl::StrAppend(&name, ":", allocation.pod_id());
  if (tenant.scope() == CONTAINER) absl::StrAppend(&name, ":", allocation.directory());
  tenant.set_name(name);
  return tenant;
}

}  // namespace

const ResourceClass* FindClass(const State& state, const std::string& resource) {
  const auto found = absl::c_find_if(state.classes(),
                                     [&](const auto& each) { return each.resource() == resource; });
  return found == state.classes().end() ? nullptr : &*found;
}

void AllocationTable::SetClasses(const Classes& classes) {
  std::set<std::string> needed;
  for (const Allocation& allocation : state_.allocations()) needed.insert(allocation.resource());
  for (const TenantRecord& tenant : state_.tenants()) needed.insert(tenant.resource());
  for (const ResourceClass& replacement : classes) needed.erase(replacement.resource());
  EraseIf(*state_.mutable_classes(),
          [&](const ResourceClass& old) { return !needed.contains(old.resource()); });
  state_.mutable_classes()->Add(classes.begin(), classes.end());
}

void AllocationTable::NoteFree(const std::string& resource, const DeviceIds& slots) {
  std::set<std::string> gone;
  for (const Allocation& held : state_.allocations()) {
    if (held.admitted() && held.owner().pod().empty() && Overlaps(held, resource, slots)) {
      gone.insert(held.pod_id());
    }
  }
  for (const std::string& pod_id : gone) EndPod(pod_id, "its slot is free again");
}

std::string AllocationTable::Allocate(const std::string& resource, const DeviceIds& slots) {
  const int64_t now = absl::ToUnixSeconds(absl::Now());
  std::set<std::string> replaced;
  for (const Allocation& earlier : state_.allocations()) {
    if (earlier.admitted() && Overlaps(earlier, resource, slots)) replaced.insert(earlier.pod_id());
  }
  for (const std::string& pod_id : replaced) EndPod(pod_id, "another pod has its slot");
  // Those that remain are this pod's init containers', or were for a pod that never ran.
  EraseIf(*state_.mutable_allocations(), [&](const Allocation& earlier) {
    return Overlaps(earlier, resource, slots) && now - earlier.unix_seconds() > kAdmissionSeconds;
  });

  Allocation& allocation = *state_.add_allocations();
  allocation.set_directory(absl::StrFormat("%016x", SecureRandom()));
  allocation.set_resource(resource);
  allocation.mutable_slots()->Add(slots.begin(), slots.end());
  allocation.set_unix_seconds(now);
  return allocation.directory();
}

std::set<std::string> AllocationTable::Identify(const std::vector<kubelet::Pod>& pods) {
  std::set<std::string> listed;
  for (const kubelet::Pod& pod : pods) {
    std::map<int, std::string> containers;  // By the index of their allocations.
    std::string pod_id;
    for (const kubelet::Container& container : pod.containers) {
      for (const auto& [resource, slots] : container.devices) {
        const int index = Find(resource, slots);
        if (index < 0) continue;
        containers[index] = container.name;
        if (pod_id.empty()) pod_id = state_.allocations(index).pod_id();
      }
    }
    if (containers.empty()) continue;
    if (pod_id.empty()) pod_id = NewPodId();
    listed.insert(pod_id);

    Workload owner;
    owner.set_namespace_(pod.name_space);
    owner.set_pod(pod.name);
    for (const auto& [index, name] : containers) {
      owner.set_container(name);
      Assign(index, pod_id, owner);
    }
  }
  return listed;
}

absl::Status AllocationTable::Start(const std::string& resource, const DeviceIds& slots) {
  const int index = Find(resource, slots);
  if (index < 0) {
    return Error(Reason::kNotFound,
                 "rdmareg has no record of giving out %s of %s; delete the pod and create it again",
                 absl::StrJoin(slots, ", "), resource);
  }
  // No listed container has these slots, so only init containers do, and of a pod we cannot name.
  if (state_.allocations(index).tenant().empty()) Assign(index, NewPodId(), Workload());

  const std::string pod_id = state_.allocations(index).pod_id();
  for (Allocation& allocation : *state_.mutable_allocations()) {
    if (allocation.pod_id() == pod_id) allocation.set_admitted(true);
  }
  return absl::OkStatus();
}

void AllocationTable::EndPod(const std::string& pod_id, const char* why) {
  EraseIf(*state_.mutable_allocations(), [&](const Allocation& allocation) {
    if (allocation.pod_id() != pod_id) return false;
    Log(Severity::kInfo, "removing directory %s of %s: %s", allocation.directory(),
        allocation.tenant(), why);
    return true;
  });
  std::set<std::string> every;
  for (const TenantRecord& tenant : state_.tenants()) every.insert(tenant.name());
  Prune(every);
}

void AllocationTable::Prune(const std::set<std::string>& with_names) {
  std::set<std::string> in_use;
  for (const Allocation& allocation : state_.allocations()) in_use.insert(allocation.tenant());
  EraseIf(*state_.mutable_tenants(), [&](const TenantRecord& tenant) {
    const bool lingers = tenant.scope() == NAMESPACE && with_names.contains(tenant.name());
    return !lingers && !in_use.contains(tenant.name());
  });
}

int AllocationTable::Find(const std::string& resource, const DeviceIds& slots) const {
  for (int index = state_.allocations_size() - 1; index >= 0; --index) {
    const Allocation& allocation = state_.allocations(index);
    if (allocation.resource() == resource && absl::c_equal(allocation.slots(), slots)) return index;
  }
  return -1;
}

void AllocationTable::Assign(int index, const std::string& pod_id, const Workload& owner) {
  Allocation& allocation = *state_.mutable_allocations(index);
  allocation.set_admitted(true);
  allocation.set_pod_id(pod_id);
  *allocation.mutable_owner() = owner;
  if (!allocation.tenant().empty()) return;
  AssignTenant(allocation);

  // Only earlier ones: a later one may be another pod's, not listed yet. And they do not count as
  // admitted, since this pod's next container may be about to get more of their slots.
  DeviceIds slots = SlotsOf(allocation);
  while (--index >= 0) {
    Allocation& earlier = *state_.mutable_allocations(index);
    if (!earlier.tenant().empty() || !Overlaps(earlier, allocation.resource(), slots)) continue;
    slots.merge(SlotsOf(earlier));
    earlier.set_pod_id(pod_id);
    *earlier.mutable_owner() = owner;
    earlier.mutable_owner()->clear_container();
    AssignTenant(earlier);
  }
}

void AllocationTable::AssignTenant(Allocation& allocation) {
  TenantRecord tenant = TenantOf(allocation, *FindClass(state_, allocation.resource()));
  allocation.set_tenant(tenant.name());
  Log(Severity::kInfo, "directory %s is for %s", allocation.directory(), tenant.name());
  if (absl::c_none_of(state_.tenants(),
                      [&](const auto& known) { return known.name() == tenant.name(); })) {
    *state_.add_tenants() = std::move(tenant);
  }
}

}  // namespace rdmareg::plugin
