#ifndef RDMAREG_DAEMON_TENANT_WORKERS_H_
#define RDMAREG_DAEMON_TENANT_WORKERS_H_

#include <memory>

#include "absl/functional/any_invocable.h"
#include "absl/time/time.h"

namespace rdmareg {

// The threads on which one tenant's blocking work runs: driver calls, and whatever touches a
// descriptor that it sent. If all of them hang, only that tenant waits. Threads start on demand
// and end when idle. Thread-safe.
//
// Work that gives something back has its own queue and threads, so that it never waits behind work
// that asks for more. When no thread can be started, either queue is served by a reserve thread,
// which all tenants share.
class Workers {
 public:
  using Task = absl::AnyInvocable<void()>;
  static constexpr int kMaxThreads = 8;  // For each queue.

  Workers();
  // Does not wait, so a task may own the object that owns its workers. Queued tasks still run.
  ~Workers();

  // Never blocks. The task runs, and is destroyed, on a worker. The queue has no limit of its own:
  // each task holds a charge.
  void Post(Task task);
  // The same for a task that gives something back. It may block in the driver, but must not touch
  // a descriptor of unknown kind.
  void PostRelease(Task task);

  // Whether the calling thread is one of these.
  bool AreCalling() const;

  // Starts the reserve threads, while there are threads to be had.
  static void StartReserves();
  // For shutdown: returns whether every task of every tenant has ended by the deadline.
  static bool AwaitAllIdle(absl::Time deadline);

 private:
  class Pool;
  const std::shared_ptr<Pool> pool_;
  const std::shared_ptr<Pool> release_pool_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_WORKERS_H_
