// Agreement between a lease's memory, the GPU's work on it, and what its keys reach.
#ifndef RDMAREG_CLIENT_GPU_SYNC_H_
#define RDMAREG_CLIENT_GPU_SYNC_H_

#include <cstdint>
#include <optional>

#include "client/cache/lease.h"
#include "client/gpu/stream.h"

namespace rdmareg::client::gpu {

// The context in which a buffer's memory is used; nullopt for host memory.
std::optional<Context> ContextOf(Buffer& buffer);

// What rdmareg_sync does, for a range within the lease.
Status SyncToPeer(Lease& lease, uint64_t offset, uint64_t length, const Order& order,
                  Deadline deadline);
Status SyncFromPeer(Lease& lease, uint64_t offset, uint64_t length, const Order& order,
                    Deadline deadline);

}  // namespace rdmareg::client::gpu

#endif  // RDMAREG_CLIENT_GPU_SYNC_H_
