#ifndef RDMAREG_DAEMON_TRANSFER_WORK_TRACKER_H_
#define RDMAREG_DAEMON_TRANSFER_WORK_TRACKER_H_

#include <cstdint>
#include <deque>
#include <span>

#include "daemon/device/work.h"
#include "daemon/memory/lease.h"
#include "daemon/tenant/stats.h"
#include "daemon/transfer/arbiter.h"
#include "daemon/transfer/message.h"
#include "daemon/transfer/rings.h"

namespace rdmareg {

// The messages of one direction, from when they leave the ring until they are reported. They are
// completed in order, which frees their leases, and then reported in order, which needs room in the
// client's queue. So a client that does not poll cannot hold up a revocation. Not thread-safe.
class WorkTracker {
 public:
  // Adds a message that ends at `position` and was first seen at `arrival`, and returns its number.
  // Without a fault it is the NIC's, and takes over `uses`.
  uint64_t Add(const Message& message, uint64_t position, SteadyTime arrival, proto::Fault fault,
               std::span<LeaseUse> uses);

  // The NIC has finished this message, and those before it without complaint. Ignores a number
  // that is not the NIC's: completions can outlast a reset.
  void Complete(uint64_t number, proto::Fault fault, const WorkCompletion& result);
  // The NIC has dropped all that it had.
  void FlushAll();

  // Reports what is completed, as far as `queue` has room. Returns how many messages that was.
  uint32_t Report(uint64_t endpoint, RequestRing& ring, CompletionRing& queue, TenantStats& tenant,
                  TrafficStats& client);

  size_t size() const { return records_.size(); }
  bool on_nic() const { return completed_ < records_.size(); }
  uint64_t bytes_on_nic() const { return bytes_on_nic_; }
  bool UsesRevokedLease() const;

 private:
  struct Record {
    uint64_t tag;
    uint64_t position;
    SteadyTime arrival;
    uint32_t bytes;
    uint32_t immediate = 0;
    uint16_t request_flags;
    proto::Fault fault;
    proto::Opcode opcode;
    uint8_t completion_flags = 0;
    uint8_t uses;
    bool staged;
  };

  Record& CompleteNext(proto::Fault fault);
  // A message that the NIC was never given waits only for its turn.
  void CompleteRejected();

  std::deque<Record> records_;
  std::deque<LeaseUse> uses_;  // Of the incomplete records, in order.
  uint64_t first_number_ = 0;
  size_t completed_ = 0;
  uint64_t bytes_on_nic_ = 0;

  // Of the messages reported since the last operation ended.
  uint64_t operation_bytes_ = 0;
  proto::Fault operation_fault_ = proto::Fault::kNone;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_WORK_TRACKER_H_
