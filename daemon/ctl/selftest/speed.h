// How a self-test times transfers, whether they go through the daemon or not.
#ifndef RDMAREG_DAEMON_CTL_SELFTEST_SPEED_H_
#define RDMAREG_DAEMON_CTL_SELFTEST_SPEED_H_

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace rdmareg::ctl {

class Stopwatch {
 public:
  absl::Duration elapsed() const { return absl::FromChrono(Clock::now() - start_); }

 private:
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start_ = Clock::now();
};

struct Speed {
  std::string operation;  // "write", "read", "plain_write" or "plain_read".
  double bytes_per_second = 0;
  absl::Duration median;  // For 8 bytes, from the post to the completion.
  absl::Duration p99;
};

inline constexpr uint64_t kMostInFlight = 64;

// `post` starts a transfer of a length, and `await` waits for the oldest. Bandwidth at `size` and
// latency are measured for `duration` each.
absl::StatusOr<Speed> MeasureSpeed(std::string operation, uint64_t size, absl::Duration duration,
                                   absl::FunctionRef<absl::Status(uint64_t)> post,
                                   absl::FunctionRef<absl::Status()> await);

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_SELFTEST_SPEED_H_
