// The calls of the Endpoints service. Each blocks until the daemon answers. A queue or endpoint
// whose reply comes after its caller has given up is closed again.
#ifndef RDMAREG_CLIENT_WIRE_ENDPOINTS_H_
#define RDMAREG_CLIENT_WIRE_ENDPOINTS_H_

#include <cstdint>
#include <string>

#include "client/support/status.h"
#include "client/wire/connection.h"
#include "rdmareg/transfer.h"

namespace rdmareg::client::wire {

struct EndpointState {
  uint64_t id;
  uint32_t state;  // RDMAREG_ENDPOINT_*
  Status failure;
  std::string device;
  uint32_t port;
  uint32_t gid_index;
  uint32_t path_mtu;
  uint32_t max_gather;
  uint32_t max_message;
  bool atomics;
  rdmareg_address address;
  uint64_t peer_epoch;  // 0 if there is no peer, or it is not a daemon's.
};

// The caller must take the two descriptors that begin at `descriptor_id`.
struct NewQueue {
  uint64_t id;
  uint64_t descriptor_id;
};
struct NewEndpoint {
  EndpointState state;
  uint64_t descriptor_id;
};

Result<NewQueue> CreateQueue(Connection& connection, uint32_t entries);
// `near` and `queue` in `options` are not looked at.
Result<NewEndpoint> CreateEndpoint(Connection& connection, uint64_t queue,
                                   const rdmareg_endpoint_options& options);
// Takes over an endpoint that is kept under a name.
Result<NewEndpoint> ResumeEndpoint(Connection& connection, uint64_t queue, const char* name,
                                   uint64_t id);

Result<EndpointState> ConnectEndpoint(Connection& connection, uint64_t id,
                                      const rdmareg_address& peer);
Result<EndpointState> ResetEndpoint(Connection& connection, uint64_t id);
Result<EndpointState> QueryEndpoint(Connection& connection, uint64_t id);

Status CloseQueue(Connection& connection, uint64_t id);
Status CloseEndpoint(Connection& connection, uint64_t id);

}  // namespace rdmareg::client::wire

#endif  // RDMAREG_CLIENT_WIRE_ENDPOINTS_H_
