#ifndef RDMAREG_DAEMON_SERVICE_ENDPOINTS_SERVICE_H_
#define RDMAREG_DAEMON_SERVICE_ENDPOINTS_SERVICE_H_

#include "absl/status/status.h"
#include "daemon/service/router.h"
#include "daemon/transfer/client_endpoints.h"

namespace rdmareg {

namespace v1 {
class CreateEndpointResponse;
}

// The handlers of rdmareg.v1.Endpoints.
void AddEndpointsService(Router& router);

// Makes an endpoint the client's, sends it the descriptors and describes it. On a worker.
absl::Status GiveEndpoint(Client& client, const EndpointHold& endpoint, QueueId queue,
                          v1::CreateEndpointResponse& response);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SERVICE_ENDPOINTS_SERVICE_H_
