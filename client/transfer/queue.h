// A completion queue. Its one lock also guards the rings of its endpoints. The library has no
// thread, so whichever call holds the lock collects the daemon's completions for all the others.
#ifndef RDMAREG_CLIENT_TRANSFER_QUEUE_H_
#define RDMAREG_CLIENT_TRANSFER_QUEUE_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/spin.h"
#include "client/client.h"
#include "client/support/deadline.h"
#include "client/transfer/rings.h"

namespace rdmareg::client {

// Thread-safe.
class Queue {
 public:
  static Result<std::shared_ptr<Queue>> Create(Client& client, uint32_t entries);
  Queue(std::shared_ptr<Connection> connection, uint64_t id);
  ~Queue();

  uint64_t id() const { return id_; }
  const std::shared_ptr<Connection>& connection() const { return connection_; }
  // 0 means the client's timeout.
  Deadline DeadlineIn(uint32_t milliseconds) const;

  // What the C functions of these names do.
  Result<size_t> Poll(std::span<rdmareg_completion> out);
  Result<size_t> Wait(std::span<rdmareg_completion> out, Deadline deadline);
  Result<rdmareg_completion> Await(Rings& rings, uint64_t tag, Deadline deadline);
  Result<int> Descriptor();

  // Unpins the leases of all that has ended.
  void Reap();

  // Holds the lock. Unlocking finishes deferred releases, which may call the daemon.
  class Lock {
   public:
    explicit Lock(Queue& queue) : queue_(queue), lock_(queue.mu_) {}
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() { Unlock(); }

   private:
    friend class Queue;
    void Unlock();

    Queue& queue_;
    std::unique_lock<std::mutex> lock_;
  };

  // The rest is for endpoints, and needs the lock.

  // The rings stay in place until End.
  Status Join(Rings& rings);
  // Completes what is left in the rings with `reason`, and forgets them.
  void End(Rings& rings, Reason reason, const char* message);
  // Takes the new completions, and learns how much room there is in `rings`, which may be null.
  void Collect(Rings* rings);
  // Adds a completion for the program.
  void Deliver(const rdmareg_completion& completion, Finisher finisher);
  // Has waiting threads look again, after a change that did not come from the daemon.
  void Poke();

  // Collects until `done()`, which runs under the lock. Returns false at the deadline.
  template <typename Done>
  bool WaitUntil(Lock& lock, Rings* rings, Deadline deadline, Done done) {
    for (Spinner spinner;;) {
      const bool sleeps = spinner.exhausted();
      if (sleeps && !sleeper_) Arm();
      Collect(rings);
      if (done()) return true;
      if (spinner.yielding() && Clock::now() >= deadline) return false;
      if (sleeps && releases_.empty()) {
        Sleep(lock, deadline);
      } else {
        lock.Unlock();
        spinner.Step();
        lock.lock_.lock();
      }
    }
  }

 private:
  struct Ready {
    rdmareg_completion completion;
    Finisher finisher;
  };

  Status Open(uint64_t descriptor_id);
  proto::QueueHeader& header() const { return *shared_.memory.As<proto::QueueHeader>(); }

  // These return false if the daemon's words make no sense.
  bool ReadRing();
  bool Retire(Rings& rings, Lane& lane, uint64_t position);

  void Accept(const proto::Completion& completion);
  void Sweep();
  void Finish(Rings& rings, Lane& lane, rdmareg_completion completion);
  void EndAll(const Status& why);
  // Unlocks.
  Result<size_t> Hand(Lock& lock, std::span<rdmareg_completion> out);

  void Arm();
  void Sleep(Lock& lock, Deadline deadline);

  const std::shared_ptr<Connection> connection_;
  const uint64_t id_;
  SharedRing shared_;
  uint64_t entries_ = 0;
  PrivateFd poke_;  // An eventfd that wakes the sleeper.

  std::mutex mu_;
  uint64_t head_ = 0;
  std::unordered_map<uint64_t, Rings*> members_;
  std::deque<Ready> ready_;
  std::vector<Lease*> releases_;  // Their last pins, to drop outside the lock.
  Status ended_;
  // One thread sleeps on the descriptors, and the others until it wakes.
  bool sleeper_ = false;
  std::condition_variable woken_;
  // For the program's event loop: an epoll of the daemon's socket and of `has_ready_`, an eventfd.
  PrivateFd watched_;
  PrivateFd has_ready_;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_TRANSFER_QUEUE_H_
