// The cgroups that stand for jobs. A path is one within the unified hierarchy, as in
// /proc/PID/cgroup. These functions read only the kernel's memory.
#ifndef RDMAREG_DAEMON_TENANT_CGROUP_H_
#define RDMAREG_DAEMON_TENANT_CGROUP_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rdmareg {

struct Cgroup {
  // Nothing if there is none at this path.
  static std::optional<Cgroup> At(const std::string& path);
  static std::vector<Cgroup> Matching(const std::string& pattern);
  // The cgroup at or above `path` that matches the pattern.
  static std::optional<Cgroup> Containing(const std::string& path, const std::string& pattern);

  bool Exists() const;
  // Whether only root can have made it and its ancestors.
  bool MadeByRoot() const;

  std::string path;
  uint64_t id = 0;  // Not used again until the host reboots.
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_CGROUP_H_
