// The initiator reads and writes the target's memory. On one host both are in this process.
#ifndef RDMAREG_DAEMON_CTL_SELFTEST_ROLES_H_
#define RDMAREG_DAEMON_CTL_SELFTEST_ROLES_H_

#include <string>
#include <vector>

#include "daemon/ctl/selftest/party.h"

namespace rdmareg::ctl {

inline constexpr uint64_t kShortMessage = 8;  // Bytes.

struct Step {
  std::string name;
  absl::Status status;
  absl::Duration time;
};

struct Speed {
  std::string operation;  // "write" or "read".
  double bytes_per_second = 0;
  absl::Duration median;  // For 8 bytes, from the post to the completion.
  absl::Duration p99;
};

// Of one pair of devices.
struct Trial {
  bool passed() const { return steps.back().status.ok(); }

  Note initiator;
  Note target;
  std::vector<Step> steps;  // Up to the first that failed.
  std::vector<Speed> speeds;
};

struct SelftestReport {
  absl::Status Verdict() const;  // The first failure.

  Note initiator;
  Note target;
  Note skipped;
  std::vector<Trial> trials;
};

// Tries each of our devices against the target's device in the same position.
absl::StatusOr<SelftestReport> RunInitiator(const Party& party, Channel channel);

// Answers until the initiator has finished, and returns its verdict.
absl::Status RunTarget(const Party& party, Channel channel);

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_SELFTEST_ROLES_H_
