#ifndef RDMAREG_DAEMON_DEVICE_CALL_WATCH_H_
#define RDMAREG_DAEMON_DEVICE_CALL_WATCH_H_

#include <chrono>
#include <list>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace rdmareg {

// Knows how long the oldest running driver call has taken, without a timer. Thread-safe.
class CallWatch {
 public:
  using Clock = std::chrono::steady_clock;

  // Marks a call as running for as long as it lives.
  class Call {
   public:
    explicit Call(CallWatch& watch) : watch_(watch) {
      const absl::MutexLock lock(&watch_.mu_);
      start_ = watch_.starts_.insert(watch_.starts_.end(), Clock::now());
    }
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() {
      const absl::MutexLock lock(&watch_.mu_);
      watch_.starts_.erase(start_);
    }

   private:
    CallWatch& watch_;
    std::list<Clock::time_point>::iterator start_;
  };

  Clock::duration Longest() const {
    const absl::MutexLock lock(&mu_);
    return starts_.empty() ? Clock::duration::zero() : Clock::now() - starts_.front();
  }

 private:
  mutable absl::Mutex mu_;
  std::list<Clock::time_point> starts_ ABSL_GUARDED_BY(mu_);  // Oldest first.
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_CALL_WATCH_H_
