#ifndef RDMAREG_DAEMON_SERVICE_NAMES_SERVICE_H_
#define RDMAREG_DAEMON_SERVICE_NAMES_SERVICE_H_

#include "daemon/service/router.h"

namespace rdmareg {

// The handlers of rdmareg.v1.Names.
void AddNamesService(Router& router);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_NAMES_SERVICE_H_
