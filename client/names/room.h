// Tells the creator of a name that does not fit how much it needs, how much is free, and what to
// do.
#ifndef RDMAREG_CLIENT_NAMES_ROOM_H_
#define RDMAREG_CLIENT_NAMES_ROOM_H_

#include <cstdint>

#include "client/gpu/runtime.h"
#include "client/support/status.h"

namespace rdmareg::client::names {

// Call this before allocating. The kernel does not refuse a memfd that is too large, but kills a
// process to make room for it.
Status CheckHostRoom(uint64_t length);

// Returns `failure` as it is, unless the GPU is out of memory.
Status ExplainGpuShortage(const gpu::Context& context, uint64_t length, const Status& failure);

}  // namespace rdmareg::client::names

#endif  // RDMAREG_CLIENT_NAMES_ROOM_H_
