#ifndef RDMAREG_CLIENT_PEER_NAME_SOURCE_H_
#define RDMAREG_CLIENT_PEER_NAME_SOURCE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "client/names/pull.h"
#include "client/peer/peer.h"

namespace rdmareg::client::peer {

// Reads one version of a name that a peer offers. Its reads are ordinary transfers, so they are
// striped and fail over. Use it without the service's lock.
class NameSource final : public names::Source {
 public:
  // `timeout_ms` is for each Fetch, and for an update on the peer to finish.
  NameSource(Client& client, Peer& peer, uint32_t timeout_ms)
      : client_(client), peer_(peer), timeout_ms_(timeout_ms) {}

  // Call this first. It waits for the peer to have a whole version other than `seen`.
  Status Open(const std::string& wanted, uint64_t seen, Clock::duration wait);

  Status Check() override;
  Status Fetch(std::span<const Read> reads) override;

 private:
  Result<NameState> Await(uint64_t seen, Clock::duration wait);
  Status Explain(const Status& failure) const;

  Client& client_;
  Peer& peer_;
  const uint32_t timeout_ms_;
  uint64_t change_ = 0;
  std::shared_ptr<RemoteOffer> offer_;
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_NAME_SOURCE_H_
