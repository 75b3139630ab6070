// Lets the program end a thread's long wait, as Python does on Ctrl-C.
#ifndef RDMAREG_CLIENT_SUPPORT_INTERRUPT_H_
#define RDMAREG_CLIENT_SUPPORT_INTERRUPT_H_

#include <algorithm>
#include <chrono>

#include "client/support/deadline.h"
#include "client/support/status.h"

namespace rdmareg::client {

// Make one for each wait. The program is first asked after one period, so that a call which takes
// its usual time is never cut short.
class InterruptPoll {
 public:
  using CheckFunction = int (*)(void* context);

  InterruptPoll() = default;
  // For a wait that is better finished than cut short, unless it lasts longer than `patience`.
  explicit InterruptPoll(Clock::duration patience) : next_(After(patience)) {}

  static void SetCheck(CheckFunction check, void* context) {
    check_ = check;
    context_ = context;
  }

  // How long a wait for `deadline` may sleep before it calls Check.
  Deadline Slice(Deadline deadline) const { return std::min(deadline, next_); }
  bool due() const { return next_ != Deadline::max() && Clock::now() >= next_; }

  // Fails as cancelled if the program wants the wait to end. Hold no lock: its check may call us.
  Status Check() {
    if (!due()) return {};
    if (check_ != nullptr && check_(context_) != 0) {
      return Fail(Reason::kCancelled, "the program interrupted the wait");
    }
    next_ = After(kPeriod);
    return {};
  }

 private:
  static constexpr std::chrono::milliseconds kPeriod{50};

  static Deadline After(Clock::duration time) {
    return check_ != nullptr ? Clock::now() + time : Deadline::max();
  }

  static inline constinit thread_local CheckFunction check_ = nullptr;
  static inline constinit thread_local void* context_ = nullptr;

  Deadline next_ = After(kPeriod);
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_SUPPORT_INTERRUPT_H_
