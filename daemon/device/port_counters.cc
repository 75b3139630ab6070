#include "daemon/device/port_counters.h"

#include <initializer_list>

#include "absl/strings/numbers.h"
#include "daemon/device/sysfs.h"

namespace rdmareg {
namespace {

// A counter that is missing, or that the driver cannot read, counts as 0.
uint64_t Sum(const std::string& directory, std::initializer_list<const char*> names) {
  uint64_t sum = 0;
  for (const char* name : names) {
    uint64_t value = 0;
    if (absl::SimpleAtoi(ReadAttribute(directory + name).value_or(""), &value)) sum += value;
  }
  return sum;
}

}  // namespace

PortCounters ReadPortCounters(const std::string& port, const std::string& interface) {
  const std::string standard = port + "/counters/";
  const std::string driver = port + "/hw_counters/";
  const std::string net = interface + "/statistics/";
  const bool has_bytes = Exists(standard + "port_xmit_data");
  constexpr uint64_t kWordBytes = 4;  // InfiniBand counts data in these.

  // Each list for `driver` has mlx5's names, then rxe's.
  return {
      .sent_bytes =
          has_bytes ? kWordBytes * Sum(standard, {"port_xmit_data"}) : Sum(net, {"tx_bytes"}),
      .received_bytes =
          has_bytes ? kWordBytes * Sum(standard, {"port_rcv_data"}) : Sum(net, {"rx_bytes"}),
      .sent_packets = Sum(standard, {"port_xmit_packets"}) + Sum(driver, {"sent_pkts"}),
      .received_packets = Sum(standard, {"port_rcv_packets"}) + Sum(driver, {"rcvd_pkts"}),
      .errors = Sum(standard, {"port_rcv_errors", "port_xmit_discards", "symbol_error",
                               "link_error_recovery", "link_downed"}) +
                Sum(driver, {"rx_icrc_encapsulated", "send_err", "link_downed"}),
      .retransmissions =
          Sum(driver, {"local_ack_timeout_err", "packet_seq_err", "implied_nak_seq_err",
                       "roce_adp_retrans", "out_of_sequence", "duplicate_request", "rcvd_seq_err",
                       "out_of_seq_request", "completer_retry_err"}),
      .not_ready =
          Sum(driver, {"rnr_nak_retry_err", "out_of_buffer", "rcvd_rnr_err", "send_rnr_err"}),
      .congestion = Sum(driver, {"np_ecn_marked_roce_packets", "rp_cnp_handled"}),
      .transmit_wait = Sum(standard, {"port_xmit_wait"}),
  };
}

}  // namespace rdmareg
