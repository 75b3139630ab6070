// The threads that serve the rings. They make no call that can block, other than to sleep.
#ifndef RDMAREG_DAEMON_TRANSFER_RING_THREAD_H_
#define RDMAREG_DAEMON_TRANSFER_RING_THREAD_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <thread>
#include <unordered_map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/unique_fd.h"

namespace rdmareg {

// Gives each client with work one turn in a round, however many endpoints it has. What has long
// had nothing to do is put to sleep, and so is the thread once all of it is. Thread-safe.
class RingThread {
 public:
  // What the thread serves: an endpoint's rings.
  class Task {
   public:
    virtual ~Task() = default;

    // Does a bounded amount of work. Returns a rough measure of it, which is 0 if there was none.
    virtual uint32_t Poll() = 0;
    // From Sleep() to Wake(), new work makes one of these readable anew.
    virtual std::array<int, 2> descriptors() const = 0;
    virtual void Sleep() = 0;
    virtual void Wake() = 0;
  };

  static absl::StatusOr<std::shared_ptr<RingThread>> Start();
  RingThread(UniqueFd epoll, UniqueFd command_signal);
  // It has no tasks left.
  ~RingThread();

  // These wait for the end of the current round.
  absl::Status Add(Task& task, uint64_t client);
  void Remove(Task& task);
  // Between these two, the task belongs to the caller.
  void Pause(Task& task);
  void Resume(Task& task);

 private:
  enum class State : uint8_t { kAwake, kAsleep, kPaused };
  struct Entry {
    Task* task;
    uint64_t client;
    State state = State::kPaused;
    uint32_t idle_polls = 0;
  };
  struct BusyClient {
    uint64_t id;
    std::list<Entry*> awake;  // The front one has the next turn.
  };
  struct Command;

  // Runs `action` on the thread, and waits for it.
  void Call(absl::FunctionRef<void()> action) ABSL_LOCKS_EXCLUDED(mu_);
  void RunCommands() ABSL_LOCKS_EXCLUDED(mu_);

  void Run();
  uint32_t Round(uint32_t idle_limit);
  void WakeSignalled(int timeout_ms);
  void Wake(Entry& entry);
  void Unschedule(Entry& entry);
  void Unwatch(const Task& task);

  const UniqueFd epoll_;
  const UniqueFd command_signal_;
  std::atomic<bool> has_commands_ = false;
  absl::Mutex mu_;
  std::vector<Command*> commands_ ABSL_GUARDED_BY(mu_);

  // The thread's own.
  std::unordered_map<Task*, Entry> entries_;
  std::list<BusyClient> busy_;
  size_t asleep_ = 0;
  bool stopping_ = false;

  std::thread thread_;
};

// Shares a few threads among all clients. A thread ends with its last holder. Thread-safe.
class RingThreads {
 public:
  RingThreads();

  // The thread with the fewest holders.
  absl::StatusOr<std::shared_ptr<RingThread>> Acquire() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::Mutex mu_;
  std::vector<std::weak_ptr<RingThread>> threads_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_RING_THREAD_H_
