// The daemon's ends of the rings in proto/ring.h. The client can write any byte of them at any
// time, so sizes and the daemon's own cursors are kept here and never read back. Nothing blocks.
#ifndef RDMAREG_DAEMON_TRANSFER_RINGS_H_
#define RDMAREG_DAEMON_TRANSFER_RINGS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/mapping.h"
#include "base/unique_fd.h"
#include "daemon/tenant/quota.h"
#include "proto/ring.h"

namespace rdmareg {

// A ring's memory, the descriptor that the daemon keeps beside it, and the charges for both.
struct RingResources {
  std::vector<Charge> charges;
  Mapping memory;
  UniqueFd fd;
};

// One direction of an endpoint. For one thread at a time.
class RequestRing {
 public:
  RequestRing(proto::RequestCursors& cursors, const proto::Slot<proto::Request>* slots,
              uint32_t entries)
      : cursors_(&cursors), slots_(slots), entries_(entries) {}

  // The position of the first entry that has not been consumed.
  uint64_t next() const { return next_; }
  uint64_t retired() const { return retired_; }

  // How many entries are waiting, or nothing if the tail makes no sense.
  std::optional<uint64_t> Waiting() const {
    // Fetches the entry alongside the tail, not after it.
    __builtin_prefetch(&slots_[next_ & (entries_ - 1)]);
    const uint64_t waiting = cursors_->tail.load(std::memory_order_acquire) - next_;
    if (waiting > entries_ - (next_ - retired_)) return std::nullopt;
    return waiting;
  }

  proto::Request Take() { return slots_[next_++ & (entries_ - 1)].Load(); }

  // Puts back what has been taken from `position` on.
  void Rewind(uint64_t position) { next_ = position; }

  void MarkPosted() { cursors_->posted.store(next_, std::memory_order_release); }
  void Retire(uint64_t position) {
    retired_ = position;
    cursors_->retired.store(position, std::memory_order_release);
  }

 private:
  proto::RequestCursors* cursors_;
  const proto::Slot<proto::Request>* slots_;
  uint64_t entries_;
  uint64_t next_ = 0;
  uint64_t retired_ = 0;
};

// An endpoint's two request rings and its doorbell.
class EndpointRings {
 public:
  // The sizes are powers of two. Appends the client's two descriptors to `for_client`.
  static absl::StatusOr<EndpointRings> Create(Quota& quota, uint32_t send_entries,
                                              uint32_t receive_entries,
                                              std::vector<UniqueFd>& for_client);

  RequestRing send() const;
  RequestRing receive() const;

  // Watch it edge-triggered, and never read it: the client can make a read block.
  int doorbell() const { return resources_.fd.get(); }

  // After falling asleep, look at the tails once more.
  void SetAsleep(bool asleep) const;

 private:
  EndpointRings(RingResources resources, uint32_t send_entries, uint32_t receive_entries);
  proto::EndpointHeader& header() const { return *resources_.memory.As<proto::EndpointHeader>(); }

  RingResources resources_;
  uint32_t send_entries_;
  uint32_t receive_entries_;
};

// A queue's completion ring. Thread-safe, since the queue's endpoints may be on several NICs.
class CompletionRing {
 public:
  // `entries` is a power of two. Appends the client's two descriptors to `for_client`.
  static absl::StatusOr<std::shared_ptr<CompletionRing>> Create(Quota& quota, uint32_t entries,
                                                                std::vector<UniqueFd>& for_client);
  CompletionRing(RingResources resources, uint32_t entries);

  // Returns false if there is no room. The client then wakes the queue's endpoints when there is.
  bool Push(const proto::Completion& completion) ABSL_LOCKS_EXCLUDED(mu_);

  // Wakes the client if it is waiting. Call it after moving any cursor.
  void Notify() const;

 private:
  proto::QueueHeader& header() const { return *resources_.memory.As<proto::QueueHeader>(); }
  bool HasRoom() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const RingResources resources_;
  const uint64_t entries_;
  absl::Mutex mu_;
  uint64_t tail_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t head_ ABSL_GUARDED_BY(mu_) = 0;  // As last seen.
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_RINGS_H_
