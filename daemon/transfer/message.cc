#include "daemon/transfer/message.h"

#include <algorithm>

#include "proto/operation.h"

namespace rdmareg {
namespace {

using proto::Fault;
using proto::Request;

bool WellFormed(const Request& entry, const MessageRules& rules) {
  // A receive stands alone.
  const uint16_t allowed = rules.receives
                               ? Request::kSignalled | Request::kGather | Request::kCancelled
                               : Request::kKnownFlags;
  return proto::IsKnown(entry.opcode) &&
         (entry.opcode == proto::Opcode::kReceive) == rules.receives && entry.reserved == 0 &&
         (entry.flags & ~allowed) == 0;
}

Fault Validate(const Message& message, const MessageRules& rules) {
  const Request& head = message.head();
  if (message.has(Request::kCancelled)) return Fault::kCancelled;
  if (!rules.reliable && proto::NeedsRc(head.opcode)) return Fault::kNotOnUc;
  if (message.bytes > rules.max_bytes) return Fault::kTooLong;
  if (proto::IsAtomic(head.opcode) && (message.count != 1 || head.length != proto::kAtomicBytes ||
                                       head.remote_address % proto::kAtomicBytes != 0)) {
    return Fault::kBadAtomic;
  }
  return Fault::kNone;
}

}  // namespace

Fault ReadMessage(RequestRing& ring, uint64_t waiting, const MessageRules& rules,
                  Message& message) {
  message.count = 0;
  message.bytes = 0;
  while (message.count < std::min<uint64_t>(waiting, rules.max_gather)) {
    const Request& entry = message.entries[message.count++] = ring.Take();
    if (!WellFormed(entry, rules)) break;
    message.bytes += entry.length;
    if ((entry.flags & Request::kGather) == 0) return Validate(message, rules);
  }
  return Fault::kGarbled;
}

bool CutMessage(Message& message, uint64_t start, uint64_t length) {
  Request& head = message.entries[0];
  if (head.opcode != proto::Opcode::kRead && head.opcode != proto::Opcode::kWrite) return false;
  if (start == 0 && message.bytes <= length) return false;

  head.remote_address += start;
  if (start > 0) head.flags &= ~Request::kFence;
  const bool more = message.bytes - std::min(start, message.bytes) > length;
  if (more) head.flags |= Request::kMore;
  message.bytes = 0;
  for (Request& piece : std::span(message.entries).first(message.count)) {
    const uint64_t skipped = std::min<uint64_t>(start, piece.length);
    start -= skipped;
    piece.offset += skipped;
    piece.length = std::min(piece.length - skipped, length - message.bytes);
    message.bytes += piece.length;
  }
  return more;
}

}  // namespace rdmareg
