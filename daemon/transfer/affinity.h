#ifndef RDMAREG_DAEMON_TRANSFER_AFFINITY_H_
#define RDMAREG_DAEMON_TRANSFER_AFFINITY_H_

#include <string>

#include "absl/status/status.h"

namespace rdmareg {

// Confines the calling thread to those of its present cores that are in a NUMA node. `nodes` is the
// directory that describes them.
absl::Status MoveToNumaNode(int node, const std::string& nodes = "/sys/devices/system/node");

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_AFFINITY_H_
