#include <cinttypes>

#include "client/cache/buffer.h"

namespace rdmareg::client {

Result<std::shared_ptr<Buffer>> ResolvePointer(Client& client, uintptr_t start, uint64_t length,
                                               const Request& request, const Status& refusal) {
  if (!refusal.ok()) return refusal;
  return Fail(Reason::kUnsupported,
              "the NIC cannot reach the %" PRIu64 " bytes at %#" PRIxPTR
              "; allocate them through rdmareg, or register their descriptor",
              length, start);
}

}  // namespace rdmareg::client
