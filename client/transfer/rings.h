// The client's end of an endpoint's request rings. Their queue's lock guards all of it.
#ifndef RDMAREG_CLIENT_TRANSFER_RINGS_H_
#define RDMAREG_CLIENT_TRANSFER_RINGS_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/mapping.h"
#include "client/support/fork.h"
#include "client/support/status.h"
#include "client/transfer/plan.h"
#include "client/wire/connection.h"
#include "proto/ring.h"

namespace rdmareg::client {

// What the daemon sends for a queue or an endpoint.
struct SharedRing {
  // Takes the descriptors `id` and `id + 1`. A forked child does not inherit the mapping.
  static Result<SharedRing> Take(Connection& connection, uint64_t id);

  Mapping memory;
  PrivateFd signal;
};

Status BadRing();

// An operation from its posting to its completion.
struct Pending {
  uint64_t tag;
  proto::Opcode opcode;
  bool signalled;
  bool notice;
  bool timed_out = false;
  uint64_t begin;  // Positions in the ring.
  uint64_t end;
  uint64_t bytes;
  std::vector<Lease*> leases;  // Pinned.
  std::shared_ptr<Outcome> outcome;
  Finisher finisher;
};

// One direction.
class Lane {
 public:
  Lane() = default;
  Lane(proto::RequestCursors& cursors, proto::Slot<proto::Request>* slots, uint32_t entries)
      : cursors_(&cursors), slots_(slots), entries_(entries) {}

  uint32_t entries() const { return entries_; }
  uint64_t tail() const { return tail_; }
  uint64_t room() const { return entries_ - (tail_ - retired_); }

  // The daemon's cursors as they are now.
  uint64_t LoadRetired() const { return cursors_->retired.load(std::memory_order_acquire); }
  uint64_t LoadPosted() const { return cursors_->posted.load(std::memory_order_acquire); }
  // Returns false, and does nothing, if the position is past the tail.
  bool Retire(uint64_t position);

  // There is room for them, and they end with a whole message.
  void Append(std::span<const proto::Request> entries);
  // Marks the operation's entries that the daemon may not have read yet.
  void Withdraw(const Pending& operation);

  std::deque<Pending> pending;  // In order.
  bool feeding = false;         // The last of them is still being appended.

 private:
  proto::RequestCursors* cursors_ = nullptr;
  proto::Slot<proto::Request>* slots_ = nullptr;
  uint32_t entries_ = 0;
  uint64_t tail_ = 0;
  uint64_t retired_ = 0;
};

struct Rings {
  static Result<Rings> Open(uint64_t endpoint, SharedRing shared);

  Lane& lane(proto::Opcode opcode) { return opcode == proto::Opcode::kReceive ? receive : send; }
  // Wakes the daemon if it has stopped watching these rings.
  void Ring() const;

  uint64_t endpoint = 0;
  SharedRing shared;
  Lane send;
  Lane receive;
  Status ended;  // Why it takes no more operations.
  uint64_t notices_posted = 0;
  uint64_t notices_done = 0;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_RINGS_H_
