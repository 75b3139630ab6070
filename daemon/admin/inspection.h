#ifndef RDMAREG_DAEMON_ADMIN_INSPECTION_H_
#define RDMAREG_DAEMON_ADMIN_INSPECTION_H_

#include "daemon/rpc/router.h"

namespace rdmareg {

// Adds Registry.Inspect, through which a client makes those calls of Admin that change nothing. It
// sees its own tenant, or everything if it is in one of the policy's reader groups.
void AddInspection(Router& router);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_ADMIN_INSPECTION_H_
