// What an Ethernet interface's driver says of its link. Neither call needs root.
#ifndef RDMAREG_DAEMON_CTL_DOCTOR_LINK_H_
#define RDMAREG_DAEMON_CTL_DOCTOR_LINK_H_

#include <cstdint>
#include <optional>
#include <string>

namespace rdmareg::ctl {

// A bit for each priority that has flow control, or nothing if the driver does not say.
std::optional<uint32_t> LosslessPriorities(const std::string& interface);

// The fastest of the usual Ethernet speeds that it supports, in Mb/s, or 0.
uint32_t RatedSpeed(const std::string& interface);

}  // namespace rdmareg::ctl

#endif  // RDMAREG_DAEMON_CTL_DOCTOR_LINK_H_
