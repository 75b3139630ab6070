// What passes between the kubelet and the rest of the plugin, free of gRPC.
#ifndef RDMAREG_DEPLOY_KUBERNETES_PLUGIN_KUBELET_TYPES_H_
#define RDMAREG_DEPLOY_KUBERNETES_PLUGIN_KUBELET_TYPES_H_

#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace rdmareg::kubelet {

using DeviceIds = std::set<std::string>;

struct Device {
  bool operator==(const Device&) const = default;

  std::string id;
  bool healthy = false;
  int numa_node = -1;  // Negative if unknown.
};

// What a container gets: one read-only mount, and a variable that says where it is.
struct Grant {
  std::string host_path;
  std::string container_path;
  std::string variable;
};

// Answers the kubelet's calls for one resource, on any thread.
class Provider {
 public:
  virtual ~Provider() = default;

  // `size` ids: those in `required`, and others from `available`.
  virtual DeviceIds Prefer(const DeviceIds& available, const DeviceIds& required, size_t size) = 0;
  // Once for each container, when its pod is admitted. A failure ends the pod.
  virtual absl::StatusOr<Grant> Allocate(const DeviceIds& ids) = 0;
  // Before each start of a container. After a failure the kubelet tries again.
  virtual absl::Status Prepare(const DeviceIds& ids) = 0;
};

struct Container {
  std::string name;
  std::map<std::string, DeviceIds> devices;  // By resource, other plugins' too.
};

struct Pod {
  std::string name_space;
  std::string name;
  std::vector<Container> containers;  // Without init containers, unless they are sidecars.
};

struct PodListing {
  // Differs after a restart of the kubelet, which lists no pod until it has heard of it again.
  std::string kubelet;
  std::vector<Pod> pods;
};

}  // namespace rdmareg::kubelet

#endif  // RDMAREG_DEPLOY_KUBERNETES_PLUGIN_KUBELET_TYPES_H_
