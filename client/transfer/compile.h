// Turns a plan into ring entries: merges neighbours, and cuts at segment and message limits.
#ifndef RDMAREG_CLIENT_TRANSFER_COMPILE_H_
#define RDMAREG_CLIENT_TRANSFER_COMPILE_H_

#include <cstdint>
#include <vector>

#include "client/support/status.h"
#include "client/transfer/plan.h"
#include "proto/ring.h"

namespace rdmareg::client {

// What stays the same for an endpoint's life.
struct EndpointTraits {
  uint64_t id = 0;
  uint64_t connection = 0;  // Its serial.
  const char* device = "";  // From InternDevice.
  bool reliable = true;
  bool atomics = true;
  uint32_t max_gather = 1;
  uint32_t max_message = 0;
};

struct Program {
  // With a notice, the last entry is its send, which has yet to be told where the bytes are.
  std::vector<proto::Request> entries;
  std::vector<Lease*> leases;  // To pin. Neighbours differ.
  uint64_t bytes = 0;
};

// Fails as a mismatch that names both, unless the keys are good on an endpoint's `device`.
Result<const Placement*> PlacementOn(const Keys& keys, const char* device);

// Refuses all that the daemon would, so that a mistake costs an error and not the connection.
Result<Program> Compile(const Plan& plan, const EndpointTraits& endpoint);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_COMPILE_H_
