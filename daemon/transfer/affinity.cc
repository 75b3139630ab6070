#include "daemon/transfer/affinity.h"

#include <sched.h>

#include <cerrno>

#include "daemon/device/sysfs.h"
#include "daemon/support/error.h"

namespace rdmareg {

absl::Status MoveToNumaNode(int node, const std::string& nodes) {
  const auto failure = [node] {
    const int error = errno;
    return SystemError(Reason::kDenied, error, absl::StrFormat("cannot run on NUMA node %d", node));
  };
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return failure();
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && !Exists(absl::StrFormat("%s/node%d/cpu%d", nodes, node, core))) {
      CPU_CLR(core, &cores);
    }
  }
  if (CPU_COUNT(&cores) == 0) {
    return Error(Reason::kDenied, "the daemon may use no core of NUMA node %d", node);
  }
  return sched_setaffinity(0, sizeof cores, &cores) == 0 ? absl::OkStatus() : failure();
}

}  // namespace rdmareg
