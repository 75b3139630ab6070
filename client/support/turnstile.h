#ifndef RDMAREG_CLIENT_SUPPORT_TURNSTILE_H_
#define RDMAREG_CLIENT_SUPPORT_TURNSTILE_H_

#include <condition_variable>
#include <mutex>

#include "client/support/deadline.h"

namespace rdmareg::client {

// A lock that may be held across a call to the daemon, since waiting for it has a deadline too.
// ThreadSanitizer cannot follow std::timed_mutex on the steady clock.
class Turnstile {
 public:
  class Turn {
   public:
    Turn(Turnstile& gate, Deadline deadline) : gate_(gate) {
      std::unique_lock lock(gate_.mutex_);
      mine_ = gate_.freed_.wait_until(lock, deadline, [&] { return !gate_.taken_; });
      gate_.taken_ = true;
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      if (!mine_) return;
      const std::lock_guard lock(gate_.mutex_);
      gate_.taken_ = false;
      gate_.freed_.notify_all();
    }

    // False if the deadline came first.
    explicit operator bool() const { return mine_; }

   private:
    Turnstile& gate_;
    bool mine_ = false;
  };

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  bool taken_ = false;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_SUPPORT_TURNSTILE_H_
