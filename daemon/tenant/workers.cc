#include "daemon/tenant/workers.h"

#include <pthread.h>

#include <atomic>
#include <deque>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "daemon/support/log.h"

namespace rdmareg {
namespace {

constexpr absl::Duration kIdleLife = absl::Seconds(1);

std::atomic<int64_t> unfinished_tasks = 0;
thread_local const void* own_pool = nullptr;

}  // namespace

class Workers::Pool : public std::enable_shared_from_this<Pool> {
 public:
  void Post(Task task) ABSL_LOCKS_EXCLUDED(mu_) {
    ++unfinished_tasks;
    bool grow = false;
    {
      absl::MutexLock lock(&mu_);
      tasks_.push_back(std::move(task));
      grow = std::cmp_greater(tasks_.size(), idle_) && threads_ < kMaxThreads;
      if (grow) ++threads_;
    }
    wake_.Signal();
    if (grow) StartThread();
  }

  void Close() ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    closed_ = true;
    wake_.SignalAll();
  }

 private:
  void StartThread() ABSL_LOCKS_EXCLUDED(mu_) {
    try {
      std::thread([pool = shared_from_this()] { pool->Run(); }).detach();
    } catch (const std::system_error& error) {
      // The task stays queued for a running thread, or for the one that the next Post starts.
      Log(Severity::kError, "cannot start a worker: %s; raise the limit on tasks", error.what());
      absl::MutexLock lock(&mu_);
      --threads_;
    }
  }

  void Run() {
    pthread_setname_np(pthread_self(), "worker");
    own_pool = this;
    while (Task task = Next()) {
      task();
      task = nullptr;
      --unfinished_tasks;
    }
  }

  // Returns no task when the thread should end.
  Task Next() ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    ++idle_;
    bool timed_out = false;
    while (tasks_.empty() && !closed_ && !timed_out) {
      timed_out = wake_.WaitWithTimeout(&mu_, kIdleLife);
    }
    --idle_;
    if (tasks_.empty()) {
      --threads_;
      return nullptr;
    }
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  absl::Mutex mu_;
  absl::CondVar wake_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mu_);
  int threads_ ABSL_GUARDED_BY(mu_) = 0;
  int idle_ ABSL_GUARDED_BY(mu_) = 0;
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

Workers::Workers() : pool_(std::make_shared<Pool>()) {}

Workers::~Workers() { pool_->Close(); }

void Workers::Post(Task task) {
  // The task may destroy this object before the call returns.
  std::shared_ptr(pool_)->Post(std::move(task));
}

bool Workers::AreCalling() const { return own_pool == pool_.get(); }

bool Workers::AwaitAllIdle(absl::Time deadline) {
  while (unfinished_tasks > 0 && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(1));
  return unfinished_tasks == 0;
}

}  // namespace rdmareg
