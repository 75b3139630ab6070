// The initiator reads and writes the target's memory. On one host both are in this process.
#ifndef RDMAREG_DAEMON_CTL_SELFTEST_ROLES_H_
#define RDMAREG_DAEMON_CTL_SELFTEST_ROLES_H_

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "daemon/ctl/selftest/party.h"
#include "daemon/ctl/selftest/speed.h"

namespace rdmareg::ctl {

inline constexpr uint64_t kShortMessage = 8;  // Bytes.

struct Step {
  std::string name;
  absl::Status status;
  absl::Duration time;
};

// Of one pair of devices.
struct Trial {
  bool passed() const { return std::ranges::all_of(steps, &absl::Status::ok, &Step::status); }

  Note initiator;
  Note target;
  std::vector<Step> steps;
  std::vector<Speed> speeds;
  std::map<std::string, double> figures;  // Each key ends in its unit.
  Note omitted;                           // What could not be measured, and why.
};

struct SelftestReport {
  absl::Status Verdict() const;  // The first failure.

  Note initiator;
  Note target;
  Note skipped;
  std::vector<Trial> trials;
};

// Tries each of our devices against the target's device in the same position. A thorough test
// then tries each GPU with its nearest device.
absl::StatusOr<SelftestReport> RunInitiator(const Party& party, Channel channel);

// The same without what could identify a host or its network: names, addresses and keys.
SelftestReport Anonymous(SelftestReport report);

// Answers until the initiator has finished, and returns its verdict.
absl::Status RunTarget(const Party& party, Channel channel);

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_SELFTEST_ROLES_H_
