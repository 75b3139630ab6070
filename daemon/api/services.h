// The handlers of the rdmareg.v1 services that tenants call, one service to a file.
#ifndef RDMAREG_DAEMON_API_SERVICES_H_
#define RDMAREG_DAEMON_API_SERVICES_H_

#include "absl/status/status.h"
#include "daemon/rpc/router.h"
#include "daemon/session/host.h"
#include "daemon/transfer/client_endpoints.h"

namespace rdmareg {

namespace v1 {
class CreateEndpointResponse;
}

void AddRegistryService(const Host& host, Router& router);
void AddEndpointsService(Router& router);
void AddNamesService(Router& router);
// The part of that service which concerns new versions and updates in place.
void AddNameUpdates(Router& router);

// Makes an endpoint the client's, sends it the descriptors and describes it. On a worker.
absl::Status GiveEndpoint(Client& client, const EndpointHold& endpoint, QueueId queue,
                          v1::CreateEndpointResponse& response);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_API_SERVICES_H_
