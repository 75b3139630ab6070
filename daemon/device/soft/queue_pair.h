// RC and UC. A message travels whole, but uses up the PSNs that its packets would.
#ifndef RDMAREG_DAEMON_DEVICE_SOFT_QUEUE_PAIR_H_
#define RDMAREG_DAEMON_DEVICE_SOFT_QUEUE_PAIR_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>

#include "absl/container/inlined_vector.h"
#include "daemon/device/domain.h"
#include "daemon/device/queue.h"
#include "daemon/device/soft/fabric.h"
#include "daemon/device/soft/key_table.h"
#include "daemon/device/soft/soft_device.h"

#define ON_FABRIC ABSL_EXCLUSIVE_LOCKS_REQUIRED(Fabric::mu)

namespace rdmareg {

class SoftQueuePair final : public QueuePair, private Fabric::Node {
 public:
  SoftQueuePair(std::shared_ptr<Domain> domain, QueuePairOptions options);
  ~SoftQueuePair() override;

  uint32_t number() const override { return number_; }
  absl::Status Connect(const Connection& connection) override;
  absl::Status ToError() override;
  absl::Status Reset() override;
  absl::Status Recreate() override;
  absl::StatusOr<QueuePairStatus> Query() override;
  Posted PostSend(std::span<const SendRequest> requests) override;
  Posted PostReceive(std::span<const ReceiveRequest> requests) override;

 private:
  enum class State : uint8_t { kNew, kConnected, kError };
  using Sges = absl::InlinedVector<Sge, 2>;

  struct Send {
    SendRequest request;  // Its `local` dangles.
    Sges local;
  };
  struct Receive {
    uint64_t id = 0;
    Sges local;
  };

  struct AtomicResult {
    uint32_t psn = 0;
    uint64_t found = 0;
  };

  // A request takes a slot from its posting until its completion, or a later one, is polled.
  template <typename Request>
  struct WorkQueue {
    uint64_t slots_used() const { return done + waiting.size() - retired.load(); }

    std::deque<Request> waiting;
    uint64_t done = 0;
    std::atomic<uint64_t> retired = 0;
  };

  // Pinned memory that acts as one run of bytes.
  using Bytes = absl::InlinedVector<KeyTable::Pin, 2>;

  // Carries out the leading reads and writes that succeed at once, and returns how many. It shares
  // the fabric's lock, so that several NICs copy at the same time. That is safe because it changes
  // only our sends and the two PSNs of this direction, which no other queue pair's sends touch.
  size_t CopyAtOnce(std::span<const SendRequest> requests) ABSL_NO_THREAD_SAFETY_ANALYSIS;

  void Advance() ON_FABRIC override;
  void AdvancePeer() ON_FABRIC;
  bool Retry(WorkStatus retry_cause) ON_FABRIC;
  void StopRetrying() ON_FABRIC;
  void CompleteSend(WorkStatus status) ON_FABRIC;
  void CompleteReceive(WorkCompletion completion, bool solicited = false) ON_FABRIC;
  void Flush() ON_FABRIC;
  void Clear() ON_FABRIC;

  // As requester. kRetryExceeded and kRnrRetryExceeded mean that this one try failed that way.
  WorkStatus Deliver(const Send& send) ON_FABRIC;
  SoftQueuePair* Peer() const ON_FABRIC;
  bool ReceivesFrom(const SoftQueuePair& requester) const ON_FABRIC;
  // As responder. The results are those for an RC requester.
  WorkStatus Respond(const SendRequest& request, uint32_t psn, const Bytes& theirs,
                     uint32_t length) ON_FABRIC;
  WorkStatus AnswerDuplicate(const SendRequest& request, uint32_t psn, const Bytes& theirs,
                             uint32_t length) ON_FABRIC;
  WorkStatus Execute(const SendRequest& request, const Bytes& theirs, uint32_t length) ON_FABRIC;
  WorkStatus TakeMessage(const SendRequest& request, const Bytes& theirs,
                         uint32_t length) ON_FABRIC;
  WorkStatus Refuse(const SendRequest& request, WorkStatus status) ON_FABRIC;
  // Replaces what `out` holds.
  WorkStatus Pin(std::span<const Sge> ranges, Access needed, WorkStatus refusal, Bytes& out) const;

  const std::shared_ptr<Domain> domain_;
  SoftDevice& device_;
  const QueuePairOptions options_;
  uint32_t number_ = 0;
  absl::Mutex copying_ ABSL_ACQUIRED_BEFORE(Fabric::mu);  // One thread at a time in CopyAtOnce.

  State state_ ABSL_GUARDED_BY(Fabric::mu) = State::kNew;
  Connection connection_ ABSL_GUARDED_BY(Fabric::mu);  // Its PSNs advance.
  // The latest atomics that it carried out, with which it answers their duplicates.
  std::deque<AtomicResult> atomic_results_ ABSL_GUARDED_BY(Fabric::mu);
  WorkQueue<Send> sends_ ABSL_GUARDED_BY(Fabric::mu);
  WorkQueue<Receive> receives_ ABSL_GUARDED_BY(Fabric::mu);
  // What the oldest send is waiting out, and until when.
  WorkStatus retry_cause_ ABSL_GUARDED_BY(Fabric::mu) = WorkStatus::kOk;
  absl::Time deadline_ ABSL_GUARDED_BY(Fabric::mu);
};

}  // namespace rdmareg

#undef ON_FABRIC

#endif  // RDMAREG_DAEMON_DEVICE_SOFT_QUEUE_PAIR_H_
