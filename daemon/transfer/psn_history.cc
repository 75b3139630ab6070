#include "daemon/transfer/psn_history.h"

#include "daemon/support/error.h"

namespace rdmareg {
namespace {

constexpr size_t kMaxPeers = 1024;

// A LID can change while its queue pairs live on, so it is no part of this.
std::pair<IpAddress, uint32_t> KeyOf(const EndpointAddress& peer) {
  return {peer.gid.bytes, peer.qp_number};
}

absl::Status Stale(const char* why) {
  return Error(Reason::kStale,
               "this endpoint has %s to use its address again safely; reset both sides, exchange "
               "their addresses again and connect them",
               why);
}

}  // namespace

absl::StatusOr<uint64_t> PsnHistory::PaddingFor(const EndpointAddress& peer) const {
  const auto found = padding_.find(KeyOf(peer));
  if (found == padding_.end()) {
    if (padding_.size() == kMaxPeers) return Stale("had too many peers");
    return 0;
  }
  if (found->second > kMaxRewind) return Stale("exchanged too many packets with that peer");
  return found->second;
}

void PsnHistory::Record(const EndpointAddress& peer, const SendSequence& sent,
                        std::optional<uint32_t> expected_psn, bool refusal) {
  if (peer.transport != Transport::kRc) return;  // UC has no duplicates.
  const bool too_long = sent.high_water() > kMaxRewind || !expected_psn ||
                        ((*expected_psn - peer.psn) & kPsnMask) > kMaxRewind;
  // A queue pair that has failed answers nothing until it has started again, so it needs no
  // padding. A daemon gets it anyway where it can, in case the NAK was lost or crossed the resuming
  // of a kept endpoint. Any other peer may have refused the padding itself.
  if (refusal && (too_long || peer.epoch == 0)) {
    padding_.erase(KeyOf(peer));
  } else {
    padding_[KeyOf(peer)] = too_long ? kMaxRewind + 1 : sent.high_water();
  }
}

}  // namespace rdmareg
