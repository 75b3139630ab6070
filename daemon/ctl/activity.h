// Turns two samples of the daemon's counters into rates.
#ifndef RDMAREG_DAEMON_CTL_ACTIVITY_H_
#define RDMAREG_DAEMON_CTL_ACTIVITY_H_

#include <cstdint>
#include <string>

#include "proto/admin.pb.h"

namespace rdmareg::ctl {

// Each list of rates is in the order of the list that it is about. With no time between the
// samples, all rates are 0.
v1::Activity ActivityBetween(const v1::Figures& before, const v1::Figures& now);

// From microseconds in each second, and at most 1.
double PartOfTime(uint64_t microseconds);
// "<300us", or "" if nothing was measured.
std::string FormatLatency(uint64_t bound_microseconds);

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_ACTIVITY_H_
