#include "daemon/tenant/workers.h"

#include <pthread.h>

#include <array>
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
std::atomic<bool> short_of_threads = false;
thread_local const void* own_pool = nullptr;

}  // namespace

class Workers::Pool : public std::enable_shared_from_this<Pool> {
 public:
  // A pool without a reserve is one itself: it has a single thread, which never ends.
  explicit Pool(Pool* reserve) : reserve_(reserve) {}

  static Pool& Reserve(bool for_releases) {
    static const auto* const reserves =
        new std::array{std::make_shared<Pool>(nullptr), std::make_shared<Pool>(nullptr)};
    return *(*reserves)[for_releases ? 1 : 0];
  }

  void Post(Task task) ABSL_LOCKS_EXCLUDED(mu_) {
    ++unfinished_tasks;
    {
      absl::MutexLock lock(&mu_);
      tasks_.push_back(std::move(task));
    }
    wake_.Signal();
    if (!Grow()) BorrowReserve();
  }

  void Close() ABSL_LOCKS_EXCLUDED(mu_) {
    absl::MutexLock lock(&mu_);
    closed_ = true;
    wake_.SignalAll();
  }

 private:
  // Returns false if the queue needs another thread and cannot have one.
  bool Grow() ABSL_LOCKS_EXCLUDED(mu_) {
    {
      absl::MutexLock lock(&mu_);
      const int most = reserve_ != nullptr ? kMaxThreads : 1;
      if (std::cmp_less_equal(tasks_.size(), idle_) || threads_ == most) return true;
      ++threads_;
    }
    try {
      std::thread([pool = shared_from_this()] {
        pthread_setname_np(pthread_self(), pool->reserve_ != nullptr ? "worker" : "reserve");
        while (Task task = pool->Next()) pool->Run(std::move(task));
      }).detach();
      short_of_threads = false;
      return true;
    } catch (const std::system_error& error) {
      if (!short_of_threads.exchange(true)) {
        Log(Severity::kError,
            "cannot start a worker (%s), so tenants take turns; raise the limit on tasks",
            error.what());
      }
      absl::MutexLock lock(&mu_);
      --threads_;
      return false;
    }
  }

  // The reserve runs one task at a time, so that the pools that need it take turns.
  void BorrowReserve() ABSL_LOCKS_EXCLUDED(mu_) {
    if (reserve_ == nullptr || borrowing_.exchange(true)) return;
    reserve_->Post([pool = shared_from_this()] {
      pool->borrowing_ = false;
      absl::ReleasableMutexLock lock(&pool->mu_);
      Task task = pool->Pop();
      lock.Release();
      if (!pool->Grow()) pool->BorrowReserve();
      if (task) pool->Run(std::move(task));
    });
  }

  void Run(Task task) {
    own_pool = this;
    std::exchange(task, nullptr)();
    own_pool = nullptr;
    --unfinished_tasks;
  }

  // Returns no task when the thread should end.
  Task Next() ABSL_LOCKS_EXCLUDED(mu_) {
    const absl::Duration life = reserve_ != nullptr ? kIdleLife : absl::InfiniteDuration();
    absl::MutexLock lock(&mu_);
    ++idle_;
    bool timed_out = false;
    while (tasks_.empty() && !closed_ && !timed_out) timed_out = wake_.WaitWithTimeout(&mu_, life);
    --idle_;
    if (tasks_.empty()) --threads_;
    return Pop();
  }

  Task Pop() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (tasks_.empty()) return nullptr;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  Pool* const reserve_;
  std::atomic<bool> borrowing_ = false;  // The reserve's queue has a turn for this pool.
  absl::Mutex mu_;
  absl::CondVar wake_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mu_);
  int threads_ ABSL_GUARDED_BY(mu_) = 0;
  int idle_ ABSL_GUARDED_BY(mu_) = 0;
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

Workers::Workers()
    : pool_(std::make_shared<Pool>(&Pool::Reserve(false))),
      release_pool_(std::make_shared<Pool>(&Pool::Reserve(true))) {}

Workers::~Workers() {
  pool_->Close();
  release_pool_->Close();
}

// The pointers are copied because the task may destroy this object before the call returns.
void Workers::Post(Task task) { std::shared_ptr(pool_)->Post(std::move(task)); }
void Workers::PostRelease(Task task) { std::shared_ptr(release_pool_)->Post(std::move(task)); }

bool Workers::AreCalling() const {
  return own_pool == pool_.get() || own_pool == release_pool_.get();
}

void Workers::StartReserves() {
  for (const bool for_releases : {false, true}) Pool::Reserve(for_releases).Post([] {});
}

bool Workers::AwaitAllIdle(absl::Time deadline) {
  while (unfinished_tasks > 0 && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(1));
  return unfinished_tasks == 0;
}

}  // namespace rdmareg
