// A thread that serves rings. It makes no call that can block, other than to sleep.
#ifndef RDMAREG_DAEMON_TRANSFER_RING_THREAD_H_
#define RDMAREG_DAEMON_TRANSFER_RING_THREAD_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <thread>
#include <unordered_map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/unique_fd.h"
#include "daemon/device/device.h"
#include "daemon/transfer/arbiter.h"

namespace rdmareg {

// In each round it looks at one endpoint of each busy tenant, and lets one endpoint on each NIC
// post, which that NIC's arbiter picks. What has long had nothing to do is put to sleep, and so is
// the thread once all of it is. Thread-safe.
class RingThread {
 public:
  // What the thread serves: an endpoint's rings.
  class Task {
   public:
    struct Progress {
      uint32_t work = 0;    // Entries and completions that it dealt with.
      uint64_t bytes = 0;   // Of the sends that it posted.
      uint64_t cost = 0;    // The same, with kLeastMessageCost for a shorter one.
      uint64_t on_nic = 0;  // The bytes of all its sends that have yet to complete.
      bool ready = false;   // It has more sends to post.
    };

    virtual ~Task() = default;

    // Does a bounded amount of work. Of all that, only posting sends needs a grant.
    virtual Progress Poll(Grant grant) = 0;
    // From Sleep() to Wake(), new work makes one of these readable anew.
    virtual std::array<int, 2> descriptors() const = 0;
    virtual void Sleep() = 0;
    virtual void Wake() = 0;
  };

  // The thread runs on the cores of `numa_node`, unless that is -1.
  static absl::StatusOr<std::shared_ptr<RingThread>> Start(int numa_node);
  RingThread(UniqueFd epoll, UniqueFd command_signal, int numa_node);
  // It has no tasks left.
  ~RingThread();

  int numa_node() const { return numa_node_; }

  // These wait for the end of the current round. What Add is given must last until Remove.
  absl::Status Add(Task& task, const Device& device, Tenant& tenant, TrafficStats& client);
  void Remove(Task& task);
  // Between these two, the task belongs to the caller.
  void Pause(Task& task);
  void Resume(Task& task);

 private:
  using Arbiters = std::map<const Device*, Arbiter>;
  enum class State : uint8_t { kAwake, kAsleep, kPaused };
  struct Entry : Arbiter::Flow {
    Task* task = nullptr;
    const Tenant* tenant = nullptr;
    Arbiters::iterator nic;
    State state = State::kPaused;
    uint64_t last_work = 0;  // The number of that round.
  };
  struct BusyTenant {
    const Tenant* tenant;
    std::list<Entry*> awake;  // The front one is looked at next.
  };
  struct Command;

  // Runs `action` on the thread, and waits for it.
  void Call(absl::FunctionRef<void()> action) ABSL_LOCKS_EXCLUDED(mu_);
  void RunCommands() ABSL_LOCKS_EXCLUDED(mu_);

  void Run();
  // These return a rough measure of the work done, which is 0 if there was none.
  uint64_t LookAtTasks(uint32_t idle_limit);
  uint64_t GiveTurns();
  uint64_t Record(Entry& entry, const Task::Progress& progress);

  int SleepMilliseconds() const;
  void WakeSignalled(int timeout_ms);
  void Wake(Entry& entry);
  void Unschedule(Entry& entry);
  void Unwatch(const Task& task);

  const UniqueFd epoll_;
  const UniqueFd command_signal_;
  const int numa_node_;
  std::atomic<bool> has_commands_ = false;
  absl::Mutex mu_;
  std::vector<Command*> commands_ ABSL_GUARDED_BY(mu_);

  // The thread's own.
  std::unordered_map<Task*, Entry> entries_;
  Arbiters arbiters_;
  std::list<BusyTenant> busy_;
  size_t asleep_ = 0;
  uint64_t round_ = 0;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_RING_THREAD_H_
