// Reads one message out of a request ring. Each entry is copied once, and only the copy is
// validated.
#ifndef RDMAREG_DAEMON_TRANSFER_MESSAGE_H_
#define RDMAREG_DAEMON_TRANSFER_MESSAGE_H_

#include <array>
#include <cstdint>
#include <span>

#include "daemon/transfer/rings.h"
#include "proto/ring.h"

namespace rdmareg {

inline constexpr uint32_t kMaxGather = 16;

// What one direction of an endpoint takes.
struct MessageRules {
  bool receives = false;
  bool reliable = true;
  uint32_t max_gather = 1;  // At most kMaxGather.
  uint32_t max_bytes = 0;
};

struct Message {
  const proto::Request& head() const { return entries[0]; }
  std::span<const proto::Request> pieces() const { return {entries.data(), count}; }
  bool has(proto::Request::Flag flag) const { return (head().flags & flag) != 0; }

  std::array<proto::Request, kMaxGather> entries;
  uint32_t count;
  uint64_t bytes;
};

// Consumes at least one and at most `waiting` entries. After kGarbled the ring has lost its
// framing; after any other fault `message` is whole. Its leases have yet to be checked.
proto::Fault ReadMessage(RequestRing& ring, uint64_t waiting, const MessageRules& rules,
                         Message& message);

// Narrows a read or a plain write to at most `length` of its bytes, from `start` on. If it has
// more, this returns true and sets kMore. A peer would see the cuts in any other message, so those
// stay.
bool CutMessage(Message& message, uint64_t start, uint64_t length);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_MESSAGE_H_
