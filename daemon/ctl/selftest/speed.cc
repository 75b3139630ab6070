#include "daemon/ctl/selftest/speed.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "daemon/support/error.h"

namespace rdmareg::ctl {

absl::StatusOr<Speed> MeasureSpeed(std::string operation, uint64_t size, absl::Duration duration,
                                   absl::FunctionRef<absl::Status(uint64_t)> post,
                                   absl::FunctionRef<absl::Status()> await) {
  const uint64_t window = std::clamp<uint64_t>((8 << 20) / size, 2, kMostInFlight);
  uint64_t posted = 0;
  const Stopwatch stream;
  do {
    RETURN_IF_ERROR(post(size));
    if (++posted >= window) RETURN_IF_ERROR(await());
  } while (stream.elapsed() < duration);
  for (uint64_t left = std::min(posted, window - 1); left > 0; --left) RETURN_IF_ERROR(await());
  const double rate = static_cast<double>(posted * size) / absl::ToDoubleSeconds(stream.elapsed());

  std::vector<absl::Duration> times;
  const Stopwatch all;
  do {
    const Stopwatch one;
    RETURN_IF_ERROR(post(8));
    RETURN_IF_ERROR(await());
    times.push_back(one.elapsed());
  } while (all.elapsed() < duration && times.size() < 1'000'000);
  std::sort(times.begin(), times.end());
  return Speed{std::move(operation), rate, times[times.size() / 2], times[times.size() * 99 / 100]};
}

}  // namespace rdmareg::ctl
