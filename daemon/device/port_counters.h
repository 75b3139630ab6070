// What a port has carried, whoever caused it: the daemon's clients, their peers, or other programs.
#ifndef RDMAREG_DAEMON_DEVICE_PORT_COUNTERS_H_
#define RDMAREG_DAEMON_DEVICE_PORT_COUNTERS_H_

#include <cstdint>
#include <string>

namespace rdmareg {

// The last five add up the counters of the drivers that we know. Others leave them at 0.
struct PortCounters {
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;
  uint64_t sent_packets = 0;
  uint64_t received_packets = 0;
  uint64_t errors = 0;           // Of the link: damaged or discarded packets, and losses of it.
  uint64_t retransmissions = 0;  // Signs of lost packets, in either direction.
  uint64_t not_ready = 0;        // Sends that found no receive posted, in either direction.
  uint64_t congestion = 0;       // RoCE's ECN marks and congestion notifications.
  uint64_t transmit_wait = 0;    // InfiniBand's ticks with data to send and no credit.
};

// `port` and `interface` are directories in /sys. The second gives the bytes if the first has none,
// as on Soft-RoCE. The driver answers these reads, so they may block.
PortCounters ReadPortCounters(const std::string& port, const std::string& interface);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_DEVICE_PORT_COUNTERS_H_
