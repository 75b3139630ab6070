// Memory that a server lets its peers reach.
#ifndef RDMAREG_CLIENT_PEER_OFFER_H_
#define RDMAREG_CLIENT_PEER_OFFER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "client/peer/memory.h"

namespace rdmareg::client::peer {

// Destroy it outside the service's lock.
struct Offer {
  struct Part {
    // `access` is what peers may do. 0 means the remote access of the lease.
    static Result<Part> Of(Lease& lease, std::string key, Access access);

    // As Regions::On. Unless its regions are exclusive, the lease's own keys serve too.
    Result<Lease*> On(const char* device) const;

    std::string key;
    Lease* lease;  // Pinned until the offer is withdrawn.
    Access access;
    Memory memory;
  };

  void Pin() const;
  void Unpin(Service& service) const;

  // For Regions::Register.
  void AddRegionsTo(std::vector<Regions::Of>& all);
  // Whether Regions::Register has left a NIC without keys.
  bool Incomplete(const Service& service) const;
  OfferState Describe(const Service& service) const;

  uint64_t id = 0;  // Random, so that it means nothing to another server.
  uint32_t shape = 0;
  std::vector<Part> parts;
  Status ended;           // It has been withdrawn or revoked, and its memory is not to be touched.
  std::string published;  // The message that last described it to those who had looked it up.
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_OFFER_H_
