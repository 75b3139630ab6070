// Locks that clang's thread-safety analysis can check, which those of libstdc++ are not.
// docs/architecture.md gives the order in which the library's locks are taken.
#ifndef RDMAREG_CLIENT_SUPPORT_MUTEX_H_
#define RDMAREG_CLIENT_SUPPORT_MUTEX_H_

#include <condition_variable>
#include <mutex>
#include <utility>

#include "client/support/deadline.h"
#include "client/support/interrupt.h"
#include "client/support/status.h"

#ifdef __clang__
#define RDMAREG_ANNOTATE(attribute) __attribute__((attribute))
#else
#define RDMAREG_ANNOTATE(attribute)
#endif
#define RDMAREG_GUARDED_BY(mutex) RDMAREG_ANNOTATE(guarded_by(mutex))
#define RDMAREG_REQUIRES(...) RDMAREG_ANNOTATE(requires_capability(__VA_ARGS__))
#define RDMAREG_REQUIRES_SHARED(...) RDMAREG_ANNOTATE(requires_shared_capability(__VA_ARGS__))
#define RDMAREG_EXCLUDES(...) RDMAREG_ANNOTATE(locks_excluded(__VA_ARGS__))
#define RDMAREG_ACQUIRE(...) RDMAREG_ANNOTATE(acquire_capability(__VA_ARGS__))
#define RDMAREG_RELEASE_LOCK(...) RDMAREG_ANNOTATE(release_generic_capability(__VA_ARGS__))
#define RDMAREG_UNCHECKED RDMAREG_ANNOTATE(no_thread_safety_analysis)

namespace rdmareg::client {

class RDMAREG_ANNOTATE(capability("mutex")) Mutex {
 public:
  void Lock() RDMAREG_ACQUIRE() { mutex_.lock(); }
  bool TryLock() RDMAREG_ANNOTATE(try_acquire_capability(true)) { return mutex_.try_lock(); }
  void Unlock() RDMAREG_RELEASE_LOCK() { mutex_.unlock(); }
  // For a callback that runs under the lock, where the analysis cannot see it taken.
  void AssertHeld() const RDMAREG_ANNOTATE(assert_capability()) {}

 private:
  friend class ConditionVariable;

  std::mutex mutex_;
};

class RDMAREG_ANNOTATE(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) RDMAREG_ACQUIRE(mutex) : mutex_(mutex) { mutex_.Lock(); }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() RDMAREG_RELEASE_LOCK() { mutex_.Unlock(); }

 private:
  Mutex& mutex_;
};

// Returns what `body` does, having run it without the lock.
template <typename Body>
auto WithoutLock(Mutex& mutex, Body body) RDMAREG_REQUIRES(mutex) RDMAREG_UNCHECKED {
  struct Relock {
    ~Relock() RDMAREG_UNCHECKED { mutex.Lock(); }
    Mutex& mutex;
  };
  mutex.Unlock();
  const Relock relock{mutex};
  return body();
}

class ConditionVariable {
 public:
  // May return early for no reason.
  void WaitUntil(Mutex& mutex, Deadline deadline) RDMAREG_REQUIRES(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    condition_.wait_until(lock, deadline);
    lock.release();
  }
  void NotifyAll() { condition_.notify_all(); }

 private:
  std::condition_variable condition_;
};

// A lock that may be held across a call to the daemon, because the wait for it has a deadline and
// can be interrupted. ThreadSanitizer cannot follow std::timed_mutex on the steady clock.
class TimedMutex {
 private:
  friend class TimedLock;

  Mutex mutex_;
  ConditionVariable freed_;
  bool taken_ RDMAREG_GUARDED_BY(mutex_) = false;
};

class TimedLock {
 public:
  // `timeout` is the message for a deadline that passes first.
  TimedLock(TimedMutex& lock, Deadline deadline, const char* timeout) : lock_(lock) {
    const MutexLock held(lock_.mutex_);
    if (!std::exchange(lock_.taken_, true)) return;
    for (InterruptPoll interrupt; std::exchange(lock_.taken_, true);) {
      if (Clock::now() >= deadline) {
        status_ = {Reason::kTimeout, timeout};
      } else if (interrupt.due()) {
        status_ = WithoutLock(lock_.mutex_, [&] { return interrupt.Check(); });
      } else {
        lock_.freed_.WaitUntil(lock_.mutex_, interrupt.Slice(deadline));
      }
      if (!status_.ok()) return;
    }
  }
  TimedLock(const TimedLock&) = delete;
  TimedLock& operator=(const TimedLock&) = delete;
  ~TimedLock() {
    if (!status_.ok()) return;
    const MutexLock held(lock_.mutex_);
    lock_.taken_ = false;
    lock_.freed_.NotifyAll();
  }

  // OK if the lock is held.
  const Status& status() const { return status_; }

 private:
  TimedMutex& lock_;
  Status status_;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_SUPPORT_MUTEX_H_
