#ifndef RDMAREG_DAEMON_TENANT_BANDWIDTH_H_
#define RDMAREG_DAEMON_TENANT_BANDWIDTH_H_

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "daemon/tenant/limits.h"

namespace rdmareg {

// `rate` is in bytes a second. The result is at most a year, so that it can be added to a time.
inline std::chrono::nanoseconds TimeToSend(uint64_t bytes, uint64_t rate) {
  const std::chrono::duration<double> time(static_cast<double>(bytes) / static_cast<double>(rate));
  return std::chrono::ceil<std::chrono::nanoseconds>(
      std::min<std::chrono::duration<double>>(time, std::chrono::years(1)));
}

// A tenant's limit on all NICs together: a token bucket, kept as the time until which it is empty.
// Thread-safe and free of locks.
class BandwidthLimit {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // A tenant that has paused, or whose ring thread has overslept, may make up for this long.
  static constexpr std::chrono::milliseconds kBurst{50};

  uint64_t rate() const { return rate_; }
  // A change forgives what was spent at the old rate.
  void set_rate(uint64_t rate) {
    if (rate == rate_) return;
    paid_until_ = Time();
    rate_ = rate;
  }

  Time paid_until() const { return paid_until_; }
  // Returns the new paid_until().
  Time Spend(uint64_t bytes, Time now) {
    const std::chrono::nanoseconds price = TimeToSend(bytes, rate_);
    for (Time before = paid_until_;;) {
      const Time after = std::max(before, now - kBurst) + price;
      if (paid_until_.compare_exchange_weak(before, after)) return after;
    }
  }

 private:
  std::atomic<uint64_t> rate_ = kUnlimited;
  std::atomic<Time> paid_until_{Time()};
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TENANT_BANDWIDTH_H_
