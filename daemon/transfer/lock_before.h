#ifndef RDMAREG_DAEMON_TRANSFER_LOCK_BEFORE_H_
#define RDMAREG_DAEMON_TRANSFER_LOCK_BEFORE_H_

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace rdmareg {

// Returns whether it got the lock in time. Abseil's own timed locks wait for it regardless.
inline bool LockBefore(absl::Mutex& mutex, absl::Time deadline)
    ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true, mutex) {
  while (!mutex.TryLock()) {
    if (absl::Now() >= deadline) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_LOCK_BEFORE_H_
