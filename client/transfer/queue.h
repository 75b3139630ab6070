// A completion queue. The library has no thread, so whichever call holds the queue's lock collects
// the daemon's completions for all the others. That lock also guards the rings of the queue's
// endpoints, and nobody waits while holding it.
//
// An operation that has ended gives up its leases at once. If its bytes are staged, its completion
// stays back until a call that takes completions has copied them in. So do the completions behind
// it, because a program may conclude from any completion that the earlier ones' bytes are there.
#ifndef RDMAREG_CLIENT_TRANSFER_QUEUE_H_
#define RDMAREG_CLIENT_TRANSFER_QUEUE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/spin.h"
#include "client/support/deadline.h"
#include "client/support/interrupt.h"
#include "client/support/mutex.h"
#include "client/transfer/completion_list.h"
#include "client/transfer/operation.h"
#include "client/transfer/rings.h"
#include "client/wire/connection.h"

namespace rdmareg::client {

// What ends the waits of one call.
struct WaitLimit {
  Deadline deadline;
  InterruptPoll interrupt{};
};

// Thread-safe.
class Queue {
 public:
  static Result<std::shared_ptr<Queue>> Create(std::shared_ptr<Connection> connection,
                                               uint32_t entries);
  Queue(std::shared_ptr<Connection> connection, uint64_t id, SharedRing shared, uint32_t entries,
        PrivateFd wakeup);
  ~Queue();

  uint64_t id() const { return id_; }
  Connection& connection() const { return *connection_; }
  // 0 means the client's timeout.
  Deadline DeadlineIn(uint32_t milliseconds) const;

  // What the C functions of these names do.
  Result<size_t> Poll(std::span<rdmareg_completion> out, Blocking blocking);
  Result<size_t> Wait(std::span<rdmareg_completion> out, Deadline deadline);
  Result<int> Descriptor();

  // Unpins the leases of all operations that have ended.
  void CollectAll();
  // Ends the queue and whatever operations its endpoints still have.
  void Close(const Status& why);

  // The rest is for endpoints.

  Mutex& mutex() RDMAREG_ANNOTATE(lock_returned(mutex_)) { return mutex_; }

  // Holds the lock, and afterwards finishes the deferred releases that have come due.
  class RDMAREG_ANNOTATE(scoped_lockable) Lock {
   public:
    explicit Lock(Queue& queue, Blocking blocking = Blocking::kAllowed)
        RDMAREG_ACQUIRE(queue.mutex_)
        : queue_(queue), blocking_(blocking) {
      queue_.mutex_.Lock();
    }
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() RDMAREG_RELEASE_LOCK() RDMAREG_UNCHECKED {
      if (blocking_ == Blocking::kAllowed && !queue_.releases_.empty()) queue_.FinishReleases();
      queue_.mutex_.Unlock();
    }

   private:
    Queue& queue_;
    const Blocking blocking_;
  };

  // The rings must stay in place until End.
  Status Join(Rings& rings) RDMAREG_REQUIRES(mutex_);
  // Ends the operations that are left in the rings with `outcome`, and forgets the rings.
  void End(Rings& rings, const Status& why, const proto::FaultInfo& outcome)
      RDMAREG_REQUIRES(mutex_);

  Operations NewOperations(size_t count) RDMAREG_REQUIRES(mutex_);
  // Takes back operations whose leases are pinned, and that were not posted after all.
  void Discard(Operations& operations) RDMAREG_REQUIRES(mutex_);

  // Takes the new completions, and learns how much room there is in `rings`, which may be null.
  void Collect(Rings* rings) RDMAREG_REQUIRES(mutex_);
  // Has waiting threads look again, after a change that did not come from the daemon.
  void WakeWaiters() RDMAREG_REQUIRES(mutex_);

  // These let go of the lock at times.

  Result<rdmareg_completion> Await(Rings& rings, uint64_t tag, Deadline deadline)
      RDMAREG_REQUIRES(mutex_);
  // Waits until the staged reads and atomics that were posted on `rings` have been copied in.
  // Returns false if that needs blocking, and it may not.
  Result<bool> AwaitStagedReads(Rings& rings, Blocking blocking, WaitLimit& limit)
      RDMAREG_REQUIRES(mutex_);

  // Collects until `done()`, which runs under the lock. Fails only as cancelled or timeout.
  template <typename Done>
  Status WaitUntil(Rings* rings, WaitLimit& limit, Done done) RDMAREG_REQUIRES(mutex_) {
    for (Spinner spinner;;) {
      if (spinner.exhausted()) Arm();
      Collect(rings);
      if (done()) return {};
      RDMAREG_TRY(Pause(spinner, limit));
    }
  }

 private:
  proto::QueueHeader& header() const { return *shared_.memory.As<proto::QueueHeader>(); }

  // These return false if the daemon's words make no sense.
  bool ReadRing() RDMAREG_REQUIRES(mutex_);
  bool Accept(Rings& rings, const proto::Completion& completion) RDMAREG_REQUIRES(mutex_);
  bool Retire(Rings& rings, WorkQueue& work, uint64_t position) RDMAREG_REQUIRES(mutex_);

  void CollectUnsignalled() RDMAREG_REQUIRES(mutex_);
  void FinishOldest(Rings& rings, WorkQueue& work) RDMAREG_REQUIRES(mutex_);
  void Report(const Operation& operation) RDMAREG_REQUIRES(mutex_) {
    (operation.hidden ? hidden_ : completions_).Add(operation.completion);
  }
  void Unpin(Operation& operation) RDMAREG_REQUIRES(mutex_);
  void RecycleOldest(Operations& operations) RDMAREG_REQUIRES(mutex_);
  void EndAll(const Status& why) RDMAREG_REQUIRES(mutex_);

  bool CopiesDue() const RDMAREG_REQUIRES(mutex_) { return !uncopied_.empty() && !copying_; }
  // Whether no further completion can become ready.
  bool Drained() const RDMAREG_REQUIRES(mutex_) { return !ended_.ok() && uncopied_.empty(); }
  bool HasNews() const RDMAREG_REQUIRES(mutex_);
  Result<size_t> Take(std::span<rdmareg_completion> out) RDMAREG_REQUIRES(mutex_);
  void UpdateDescriptor() RDMAREG_REQUIRES(mutex_);
  void Arm() RDMAREG_REQUIRES(mutex_);

  // These let go of the lock at times.
  Status CopyIn(Blocking blocking) RDMAREG_REQUIRES(mutex_);
  template <typename Done>
  Status CopyInUntil(Rings* rings, WaitLimit& limit, Done done) RDMAREG_REQUIRES(mutex_);
  void FinishReleases() RDMAREG_REQUIRES(mutex_);
  Status Pause(Spinner& spinner, WaitLimit& limit) RDMAREG_REQUIRES(mutex_);
  void Sleep(Deadline deadline) RDMAREG_REQUIRES(mutex_);

  const std::shared_ptr<Connection> connection_;
  const uint64_t id_;
  const SharedRing shared_;
  const uint32_t entries_;
  const PrivateFd wakeup_;  // An eventfd for the thread that sleeps on the daemon's socket.

  Mutex mutex_;
  uint64_t head_ RDMAREG_GUARDED_BY(mutex_) = 0;
  std::unordered_map<uint64_t, Rings*> members_ RDMAREG_GUARDED_BY(mutex_);
  Status ended_ RDMAREG_GUARDED_BY(mutex_);

  uint64_t finished_ RDMAREG_GUARDED_BY(mutex_) = 0;  // Counts the operations that have ended.
  Operations uncopied_ RDMAREG_GUARDED_BY(mutex_);
  bool copying_ RDMAREG_GUARDED_BY(mutex_) = false;  // A thread is at work on the first of them.
  CompletionList completions_ RDMAREG_GUARDED_BY(mutex_);
  CompletionList hidden_ RDMAREG_GUARDED_BY(mutex_);
  Operations spare_ RDMAREG_GUARDED_BY(mutex_);
  std::vector<Lease*> releases_ RDMAREG_GUARDED_BY(mutex_);  // Pins that a release is waiting for.

  // One thread sleeps on the daemon's socket, and the others until that one wakes.
  bool sleeper_ RDMAREG_GUARDED_BY(mutex_) = false;
  ConditionVariable woken_;

  // For the program's event loop: an epoll of the daemon's socket and of the eventfd `news_`.
  PrivateFd epoll_ RDMAREG_GUARDED_BY(mutex_);
  PrivateFd news_ RDMAREG_GUARDED_BY(mutex_);
  bool news_set_ RDMAREG_GUARDED_BY(mutex_) = false;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_QUEUE_H_
