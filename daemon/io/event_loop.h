#ifndef RDMAREG_DAEMON_IO_EVENT_LOOP_H_
#define RDMAREG_DAEMON_IO_EVENT_LOOP_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/unique_fd.h"

namespace rdmareg {

// The main thread's loop. Every tenant depends on it, so nothing that it runs may block. Only Post
// and Call may be used from other threads.
class EventLoop {
 public:
  using Clock = std::chrono::steady_clock;
  using Task = absl::AnyInvocable<void()>;
  using TimerId = std::pair<Clock::time_point, uint64_t>;

  class Watcher {
   public:
    virtual ~Watcher() = default;
    // `events` are epoll's.
    virtual void OnReady(uint32_t events) = 0;
  };

  static absl::StatusOr<std::unique_ptr<EventLoop>> Create();

  // The loop keeps the watcher alive until Unwatch, which it may call itself. Unwatch a descriptor
  // before closing it.
  absl::Status Watch(int fd, uint32_t events, std::shared_ptr<Watcher> watcher);
  absl::Status Watch(int fd, Task on_readable);
  void Rewatch(int fd, uint32_t events);
  void Unwatch(int fd);

  TimerId After(Clock::duration delay, Task task);
  // Harmless for a timer that has run.
  void Cancel(const TimerId& timer) { timers_.erase(timer); }

  // Runs the task on the loop's thread. Once Run has returned, both drop it instead.
  void Post(Task task) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Call(absl::FunctionRef<absl::Status()> task);

  // Returns after Stop.
  void Run();
  void Stop() { stopping_ = true; }
  // Lets go of all watchers and timers.
  void Clear();

 private:
  EventLoop(UniqueFd epoll, UniqueFd wake) : epoll_(std::move(epoll)), wake_(std::move(wake)) {}

  // Returns the milliseconds until the next timer, or -1.
  int RunTimers();
  void RunPosted() ABSL_LOCKS_EXCLUDED(mu_);

  const UniqueFd epoll_;
  const UniqueFd wake_;
  absl::flat_hash_map<int, std::shared_ptr<Watcher>> watchers_;
  std::map<TimerId, Task> timers_;
  uint64_t timers_made_ = 0;
  bool stopping_ = false;
  absl::Mutex mu_;
  std::vector<Task> posted_ ABSL_GUARDED_BY(mu_);
  bool ended_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_IO_EVENT_LOOP_H_
