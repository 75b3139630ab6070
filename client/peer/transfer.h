// What a dialler moves: the offers that it has looked up, its transfers, and their slices.
#ifndef RDMAREG_CLIENT_PEER_TRANSFER_H_
#define RDMAREG_CLIENT_PEER_TRANSFER_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/peer/memory.h"

namespace rdmareg::client::peer {

struct Rail;

struct RemoteOffer {
  struct Keys {
    std::string device;
    bool near;
    Result<Remote> remote;
  };

  // `state` is the first answer to a lookup.
  RemoteOffer(uint64_t owner, std::string looked_up, const OfferState& state);

  // Takes the keys, or the end of the offer. It fails if the state cannot be this offer's.
  Status Update(const OfferState& state);
  // NULL if the peer has yet to say anything of that NIC.
  const Keys* KeysOn(uint32_t part, const std::string& device) const;

  // These need no lock.
  const uint64_t peer;  // The id of the Peer that looked it up.
  const std::string name;
  const uint64_t id;
  const uint32_t shape;
  const std::vector<PartState> parts;  // Without their keys.

  uint64_t connection = 0;  // On which the peer keeps it up to date.
  Status ended;
  std::vector<std::vector<Keys>> keys;  // For each part.
};

// What a remote descriptor from a lookup stands for.
struct RemotePart {
  const PartState& state() const { return offer->parts[index]; }

  std::shared_ptr<RemoteOffer> offer;
  uint32_t index;
};

// The ranges of one lease, and beside each the range of one part of an offer.
struct RangeList {
  Lease* lease;
  RemotePart part;
  std::vector<Range> local;
  std::vector<Range> remote;
};

struct Transfer;

// What one rail moves as one operation. It can be repeated on any rail.
struct Slice {
  enum class Stage { kWaiting, kPreparing, kRdma, kTcp };

  Extent extent() const {
    return {list->part.offer->id, list->part.index, {remote.begin(), remote.end()}};
  }

  Transfer* transfer;
  const RangeList* list;
  Ranges local;
  Ranges remote;
  uint64_t bytes;

  uint64_t id = 0;  // As a request, and as an operation's tag.
  Stage stage = Stage::kWaiting;
  bool prepared = false;
  uint32_t strikes = 0;  // For the times that it has come back.

  // These belong to one attempt.
  Rail* rail = nullptr;
  bool awaits_nic = false;
  bool awaits_peer = false;
  Status status;
  std::unique_ptr<Arrival> arrival;  // Of a read.
  Payload sink;                      // Of a read over TCP.
  uint64_t stream_end = 0;           // Of a write over TCP: how much the stream must have sent.
};

struct Transfer {
  // These two describe it, before it is posted. They need no lock.
  Status Begin(Lease& lease, const RemotePart& part);
  Status Add(uint64_t offset, uint64_t remote_offset, uint64_t length);

  // Fills `waiting` with slices that are small enough for `rails` to share.
  void Cut(size_t rails);
  bool landed() const { return waiting.empty() && in_flight == 0; }

  bool write = false;
  std::optional<std::string> notice;
  std::vector<RangeList> lists;  // Their leases are pinned from the post until it has ended.
  uint64_t bytes = 0;

  uint64_t id = 0;  // It rises from post to post, and is the request of the notice.
  std::deque<Slice> waiting;
  size_t in_flight = 0;
  uint64_t moved = 0;
  Deadline give_up_at = Deadline::max();  // Set while it finds no path.
  bool notifying = false;
  std::atomic<bool> ended = false;  // From then on, nothing here needs the lock.
  Status status;                    // The first failure.
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_TRANSFER_H_
