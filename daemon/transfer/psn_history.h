// Makes it safe to connect an RC queue pair to the same peer again.
//
// An address names the PSN of its side's first packet, so a new connection starts there again. If
// the peer has not been connected again too, it takes those packets for duplicates, and
// acknowledges writes and sends without carrying them out. Nothing tells us which it is: the peer
// may be any verbs program, it may connect after we do, and we have no key with which to read
// anything back.
//
// We do know how many PSNs we have used towards it. So before the first operation, the endpoint
// uses them all again on RDMA writes of no bytes, which need no key and which the peer's program
// cannot see. These are the padding. Whether the peer carries them out or takes them for
// duplicates, it then expects the PSN that we send next.
//
// In the other direction, a peer that has not started again is ahead of the PSN that we expect. Its
// packets are out of order, and its operations fail as they should.
//
// PSNs wrap, so both arguments hold only for a connection that was short enough. After a longer
// one, the address is stale and the queue pair must be replaced.
#ifndef RDMAREG_DAEMON_TRANSFER_PSN_HISTORY_H_
#define RDMAREG_DAEMON_TRANSFER_PSN_HISTORY_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "daemon/transfer/settings.h"

namespace rdmareg {

// A peer can tell up to 2^23 PSNs ahead from those behind. The rest is room for a long message.
inline constexpr uint64_t kMaxRewind = 1 << 22;

// The sending side of one connection. It counts packets from the PSN in the endpoint's address.
struct SendSequence {
  // No packet that the peer has ever had from us is beyond this.
  uint64_t high_water() const { return std::max(posted, padded_to); }

  uint32_t mtu = kMaxMtu;
  uint64_t posted = 0;
  uint64_t padded_to = 0;  // Operations wait until `posted` has reached this.
};

// What one queue pair has exchanged with each of its peers. Not thread-safe.
class PsnHistory {
 public:
  // How many packets of padding a new connection to `peer` needs. Fails as stale if none will do.
  absl::StatusOr<uint64_t> PaddingFor(const EndpointAddress& peer) const;

  // Notes the end of a connection. `expected_psn` is the one that the peer was to send next, if the
  // NIC could tell. With `refusal`, one side refused a request, which fails both queue pairs.
  void Record(const EndpointAddress& peer, const SendSequence& sent,
              std::optional<uint32_t> expected_psn, bool refusal);

 private:
  // By the peer's GID and QP number. It is over kMaxRewind for a peer that is stale.
  std::map<std::pair<IpAddress, uint32_t>, uint64_t> padding_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_PSN_HISTORY_H_
