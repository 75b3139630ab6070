// The bytes of a program's lease, as rails need them: staged, flushed, or mapped for TCP. Ranges
// count from the start of the lease, lie within it and are not empty.
#ifndef RDMAREG_CLIENT_PEER_MEMORY_H_
#define RDMAREG_CLIENT_PEER_MEMORY_H_

#include <memory>
#include <optional>
#include <set>
#include <span>

#include "base/mapping.h"
#include "client/gpu/stream.h"
#include "client/memory/incoming_ranges.h"
#include "client/peer/regions.h"
#include "client/peer/stream.h"

namespace rdmareg::client::peer {

class Peer;

using Ranges = std::span<const Range>;

// Whether a NIC's completed write needs a copy or a flush before the program can see it.
bool NeedsArrival(const Lease& lease);
// Call it before a NIC reads the bytes.
Status PrepareToSend(const Lease& lease, Ranges ranges);

// Bytes on their way into a lease. While it lasts, no staging copy in the other direction touches
// them, because that would replace what has landed with the program's older bytes.
class Arrival {
 public:
  Arrival(const Lease& lease, Ranges ranges);
  Arrival(const Arrival&) = delete;
  Arrival& operator=(const Arrival&) = delete;
  ~Arrival();

  // Hands them to the program, once all have landed.
  Status Finish() const;

 private:
  friend class Memory;

  const Lease& lease_;
  std::vector<Range> ranges_;  // In the buffer.
  std::shared_ptr<IncomingRanges> incoming_;
  // For a GPU's memory over TCP: where they land, and the stream that copies them from there.
  std::shared_ptr<std::byte[]> bounce_;
  const gpu::Stream* stream_ = nullptr;
};

// What the layer keeps for a lease between transfers. Destroy it outside the service's lock.
class Memory {
 public:
  // That of a lease which the program transfers. It lasts as long as the lease's registration.
  static Memory& Of(const Lease& lease);

  explicit Memory(Regions own) : regions(std::move(own)) {}

  // For TCP: the bytes to send, and the place for those of an arrival.
  Result<Payload> Source(const Lease& lease, Ranges ranges);
  Result<Payload> Sink(Arrival& arrival);

  Regions regions;
  std::set<std::shared_ptr<Peer>> waiters;  // For the job that is registering it.

 private:
  Result<std::byte*> HostAddress(Buffer& buffer);
  Result<Payload> Bounce(const Buffer& buffer, Ranges ranges, std::shared_ptr<std::byte[]>& bounce);

  Mapping mapping_;  // Of a buffer that came as a descriptor.
  std::optional<gpu::Stream> stream_;
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_MEMORY_H_
