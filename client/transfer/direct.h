// Direct mode: a client's own verbs contexts, imported from the daemon.
#ifndef RDMAREG_CLIENT_TRANSFER_DIRECT_H_
#define RDMAREG_CLIENT_TRANSFER_DIRECT_H_

#include <cstdint>
#include <memory>

#include "client/cache/buffer.h"

namespace rdmareg::client {

// For memory without a descriptor, such as the heap or a GPU's under a peer-memory module: a
// buffer that registers the pointer itself. Null unless the client is in direct mode.
std::shared_ptr<Buffer> InPlaceBuffer(Client& client, uintptr_t start, uint64_t length);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_DIRECT_H_
