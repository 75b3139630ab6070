// Hears from the kernel about changes that no open NIC reports. For one thread; never blocks.
#ifndef RDMAREG_DAEMON_DEVICE_VERBS_HOST_WATCH_H_
#define RDMAREG_DAEMON_DEVICE_VERBS_HOST_WATCH_H_

#include <string>
#include <vector>

#include "base/unique_fd.h"

namespace rdmareg {

// A sandbox may deny any of its three channels, and it then does without that one.
class HostWatch {
 public:
  // `dev` is the directory that has, or will have, "infiniband".
  explicit HostWatch(std::string dev);

  std::vector<int> fds() const { return {nodes_.get(), uevents_.get(), links_.get()}; }

  // Each of these is about the time since its last call.
  // Whether a NIC or its device node may have come, gone or changed its permissions.
  bool DevicesChanged();
  // The interfaces that have changed, such as in their MTU. An empty name stands for any.
  std::vector<std::string> ChangedInterfaces();

 private:
  bool NodesChanged();
  void WatchNodes();

  const std::string dev_;
  // Both are needed: uevents do not reach every container, and a device node can appear before the
  // kernel lists its device.
  UniqueFd nodes_;
  UniqueFd uevents_;
  UniqueFd links_;
  int dev_watch_ = -1;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_VERBS_HOST_WATCH_H_
