// The client's end of an endpoint's two rings; docs/ring.md gives the rules. The lock of the
// endpoint's completion queue guards all of it.
#ifndef RDMAREG_CLIENT_TRANSFER_RINGS_H_
#define RDMAREG_CLIENT_TRANSFER_RINGS_H_

#include <cstdint>
#include <span>

#include "base/mapping.h"
#include "client/support/fork.h"
#include "client/support/status.h"
#include "client/transfer/operation.h"
#include "client/wire/connection.h"
#include "proto/ring.h"

namespace rdmareg::client {

// What the daemon sends for a queue or an endpoint.
struct SharedRing {
  // Takes the descriptors `id` and `id + 1`. A forked child does not inherit the mapping.
  static Result<SharedRing> Take(Connection& connection, uint64_t id);
  static Status UnknownFormat();

  Mapping memory;
  PrivateFd signal;
};

// A send queue or a receive queue.
class WorkQueue {
 public:
  WorkQueue(proto::RequestCursors& cursors, proto::Slot<proto::Request>* slots, uint32_t entries)
      : cursors_(&cursors), slots_(slots), entries_(entries) {}

  uint32_t entries() const { return entries_; }
  uint64_t tail() const { return tail_; }
  uint64_t room() const { return entries_ - (tail_ - retired_); }

  // The daemon's cursors as they are now.
  uint64_t LoadRetired() const { return cursors_->retired.load(std::memory_order_acquire); }
  uint64_t LoadPosted() const { return cursors_->posted.load(std::memory_order_acquire); }
  // Returns false, and does nothing, if the position is past the tail.
  bool Retire(uint64_t position);

  // There must be room for them, and they must end with a whole message.
  void Append(std::span<const proto::Request> entries);
  // Lets the daemon see what has been appended.
  void Publish() { cursors_->tail.store(tail_, std::memory_order_release); }
  // Marks the operation's entries that the daemon may not have read yet as cancelled.
  void Withdraw(const Operation& operation);

  // Whether an operation with this tag has yet to end.
  bool Expects(uint64_t tag) const;

  Operations pending;  // In order.
  // An operation after those, which a thread is appending part by part. No other may come between.
  Operation* partial = nullptr;

 private:
  proto::RequestCursors* cursors_;
  proto::Slot<proto::Request>* slots_;
  uint32_t entries_;
  uint64_t tail_ = 0;
  uint64_t retired_ = 0;
};

struct Rings {
  static Result<Rings> Open(Connection& connection, uint64_t endpoint, uint64_t descriptor_id);

  WorkQueue& For(proto::Opcode opcode) {
    return opcode == proto::Opcode::kReceive ? receive : send;
  }
  // Wakes the daemon if it has stopped watching these rings.
  void RingDoorbell() const;

  uint64_t endpoint;
  SharedRing shared;
  WorkQueue send;
  WorkQueue receive;
  uint32_t notices_in_flight = 0;
  Status ended;               // Why it takes no more operations.
  proto::FaultInfo ending{};  // What then became of those that it had.
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_RINGS_H_
