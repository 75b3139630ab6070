#ifndef RDMAREG_DAEMON_TRANSFER_RING_POLLER_H_
#define RDMAREG_DAEMON_TRANSFER_RING_POLLER_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "daemon/device/domain.h"
#include "daemon/memory/lease_table.h"
#include "daemon/transfer/message.h"
#include "daemon/transfer/psn_history.h"
#include "daemon/transfer/ring_thread.h"
#include "daemon/transfer/rings.h"
#include "daemon/transfer/work_tracker.h"

namespace rdmareg {

// Carries one endpoint's operations from its rings to the NIC, and their results back. It belongs
// to a ring thread, or while paused to whoever paused it. Nothing in it blocks.
class RingPoller final : public RingThread::Task {
 public:
  struct Failure {
    proto::Fault fault;
    std::string detail;
    bool refusal = false;  // One side's NIC refused the other's request.
  };

  // All that it refers to outlives the poller.
  struct Context {
    uint64_t endpoint;
    const Domain& domain;
    QueuePair& queue_pair;
    CompletionQueue& completions;
    const LeaseTable& leases;
    TenantStats& tenant_stats;
    TrafficStats& client_stats;
    PortTraffic& port_stats;
    std::atomic<uint32_t>& queue_depth;  // The entries of the send ring that are not yet retired.
    SendSequence& sequence;
    const std::atomic<bool>& client_ended;  // Once it is set, nothing is taken or reported.
    MessageRules rules;
    uint32_t send_depth;
    uint32_t receive_depth;
    // Told of the first failure, before the client is. It is to take the queue pair's work away and
    // call FlushAll(), from another thread.
    std::function<void(const Failure&)> on_failure;
  };

  enum class State : uint8_t {
    kUnconnected,  // It takes only receives.
    kConnected,
    kFailed,  // It flushes all that comes.
  };

  RingPoller(Context context, EndpointRings rings, std::shared_ptr<CompletionRing> queue,
             State state);

  Progress Poll(Grant grant) override;
  std::array<int, 2> descriptors() const override;
  void Sleep() override;
  void Wake() override;

  void set_state(State state) { state_ = state; }
  bool sends_on_nic() const { return padding_on_nic_ || send_.tracker.on_nic(); }
  bool on_nic() const { return sends_on_nic() || receive_.tracker.on_nic(); }
  bool UsesRevokedLease() const;

  // Takes some of the NIC's completions, and returns how many.
  uint32_t PollCompletions();
  // Lets the client have the completions that were held back after a flush, whose cause the
  // endpoint had yet to learn.
  void ResumeReports() { holding_reports_ = false; }
  // The queue pair has been reset: flushes what it had and what is waiting in the rings.
  void FlushAll();

 private:
  struct WorkQueue {
    RequestRing ring;
    MessageRules rules;
    uint32_t depth;
    WorkTracker tracker;
    uint64_t flush_until = 0;   // Entries before this position are from before a reset.
    bool in_operation = false;  // The last message said that more follow.
    bool skipping = false;      // One of that operation's messages did not go through.
    // A message that is being cut stays in the ring, and is read again for each part.
    uint64_t cut_at = 0;
  };
  // The send ring's tail was first seen to be so far on at this time.
  struct Arrival {
    uint64_t tail;
    SteadyTime time;
  };
  // A message that is the NIC's to carry out.
  struct Accepted {
    uint64_t number;
    uint64_t bytes;
    const proto::Request& head;
    std::span<const Sge> local;
  };

  // Moves messages from a queue's ring to its tracker, and passes the good ones to `accept`. It
  // stops at the first good one that `grant` does not cover.
  template <typename Accept>
  Progress TakeMessages(WorkQueue& queue, Grant grant, Accept accept);
  bool CanTake(const WorkQueue& queue) const;
  // Like RequestRing::Waiting, but it notes when sends arrive.
  std::optional<uint64_t> Waiting(const WorkQueue& queue);
  SteadyTime ArrivalOf(uint64_t position);
  proto::Fault Admit(const WorkQueue& queue, uint64_t position, proto::Fault parsed);
  // `lease` is that of the last piece, which is usually this one's too.
  proto::Fault Translate(const proto::Request& piece, bool writes, std::shared_ptr<Lease>& lease,
                         LeaseUse& use, Sge& sge) const;

  bool NeedsPadding() const;
  uint32_t PostPadding();
  Progress PostSends(Grant grant);
  uint32_t PostReceives();
  uint32_t Report();
  void Fail(const Failure& failure);
  void FailUnless(const absl::Status& device_status);

  const Context context_;
  const EndpointRings rings_;
  const std::shared_ptr<CompletionRing> completion_ring_;
  WorkQueue send_;
  WorkQueue receive_;
  std::deque<Arrival> arrivals_;
  uint64_t seen_tail_ = 0;
  State state_;
  bool padding_on_nic_ = false;
  proto::Fault padding_fault_ = proto::Fault::kNone;  // For the operation that waited behind it.
  bool holding_reports_ = false;
  enum class Framing : uint8_t { kSound, kGarbled, kReported } framing_ = Framing::kSound;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_RING_POLLER_H_
