#ifndef RDMAREG_DAEMON_SERVICE_REGISTRY_SERVICE_H_
#define RDMAREG_DAEMON_SERVICE_REGISTRY_SERVICE_H_

#include "daemon/service/host.h"
#include "daemon/service/router.h"

namespace rdmareg {

// The handlers of rdmareg.v1.Registry.
void AddRegistryService(const Host& host, Router& router);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_REGISTRY_SERVICE_H_
