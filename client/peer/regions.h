// The registrations that the peer layer makes of a program's memory: those on further NICs for a
// lease that it transfers, and an offer's own.
#ifndef RDMAREG_CLIENT_PEER_REGIONS_H_
#define RDMAREG_CLIENT_PEER_REGIONS_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "client/peer/service.h"

namespace rdmareg::client::peer {

// Whether a lease has live keys on a NIC, as far as is known without asking the daemon.
bool HasKeysOn(const Lease& lease, const char* device);

// Destroy it outside the service's lock.
class Regions {
 public:
  // It does not wait for the daemon.
  struct Releaser {
    void operator()(Lease* lease) const { Client::Of(*lease).ReleaseAsync(*lease, {}); }
  };
  using OwnLease = std::unique_ptr<Lease, Releaser>;

  // Regions and the program's lease on the same memory.
  struct Of {
    Regions* regions;
    const Lease* lease;
  };

  // They will cover `length` bytes from `offset` in the program's buffer. Unless they are
  // exclusive, the keys of the program's own lease serve where it has any.
  Regions(uint64_t offset, uint64_t length, RegisterOptions options)
      : offset_(offset), length_(length), options_(std::move(options)) {}

  uint64_t offset() const { return offset_; }
  bool exclusive() const { return options_.has(RDMAREG_EXCLUSIVE); }
  uint64_t length() const { return length_; }
  // Whether they have ever been registered.
  bool tried() const { return tried_; }

  // Fails if the memory must not be used now: for good if the operator has revoked any lease on it,
  // and as transient while that cannot be known. The loss of a NIC is no failure.
  Status Check(Service& service, const Lease& lease) const;
  // The lease that has keys on a NIC, or why it cannot be had. NULL means that Register may help.
  Result<Lease*> On(const char* device) const;

  // Registers each on those of the host's NICs where On gives NULL. It lets go of the lock,
  // and does not use the program's leases after that.
  static void Register(Service& service, std::span<const Of> all);
  // Forgets the failures that are old enough for another try.
  void ExpireFailures(Deadline now);
  bool has_failures() const { return !failures_.empty(); }

  // Gives up its leases, and takes no more.
  std::vector<OwnLease> Close();

 private:
  struct Failure {
    const char* device;
    Status status;
    Deadline retry_at;
  };
  struct Attempt;

  std::vector<const char*> Missing(const Service& service, const Lease& lease) const;
  void DropDead(Service& service);
  void Record(Service& service, Attempt& attempt, const Result<Lease*>& result);

  const uint64_t offset_;
  const uint64_t length_;
  const RegisterOptions options_;
  std::vector<OwnLease> leases_;
  std::vector<Failure> failures_;
  bool tried_ = false;
  bool closed_ = false;
};

}  // namespace rdmareg::client::peer

#endif  // RDMAREG_CLIENT_PEER_REGIONS_H_
