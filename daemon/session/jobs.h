#ifndef RDMAREG_DAEMON_SESSION_JOBS_H_
#define RDMAREG_DAEMON_SESSION_JOBS_H_

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "daemon/session/host.h"
#include "daemon/tenant/cgroup.h"

namespace rdmareg {

// Ends the tenant of each job when its cgroup is removed. It polls, and only while there are such
// tenants: unlike a watch, that cannot run out, and it also catches a commit that was under way at
// the last look. For the event loop's thread only.
class Jobs {
 public:
  explicit Jobs(Host& host) : host_(host) {}
  ~Jobs() {
    if (timer_) host_.loop.Cancel(*timer_);
  }

  void Watch(const std::string& tenant, Cgroup cgroup);
  // Takes on the tenants that were restored from the last daemon. Their jobs may have ended since.
  void AdoptRestored();

 private:
  struct Job {
    std::optional<Cgroup> cgroup;  // Nothing once it has gone.
    std::weak_ptr<void> removal;   // Lives as long as a task that removes its names.
  };

  void LookSoon();
  void Look();
  // Returns whether nothing is left of the tenant.
  bool End(const std::string& tenant, Job& job);

  Host& host_;
  std::map<std::string, Job> jobs_;
  std::optional<EventLoop::TimerId> timer_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_JOBS_H_
