#ifndef RDMAREG_DAEMON_MEMORY_LEASE_H_
#define RDMAREG_DAEMON_MEMORY_LEASE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "daemon/memory/region.h"
#include "daemon/tenant/quota.h"

namespace rdmareg {

class Lease;
class RegionCache;

using LeaseId = uint64_t;

// Why regions end by force.
struct Revocation {
  std::string why;
  std::string lost_device{};  // The NIC that has failed or gone, if that is the cause.
};

// Whoever holds leases: a client, or a named buffer. A revocation calls these with no lock held.
class LeaseHolder {
 public:
  virtual ~LeaseHolder() = default;

  // The lease takes no new operations, and its keys are about to die. Must not block.
  virtual void NoteRevoked(const Lease& lease, const Revocation& cause) = 0;
  // Returns when the NIC has let go of every operation on the holder's revoked leases. It waits
  // only briefly for an endpoint that is stuck in the driver, whose operations then fail on dead
  // keys.
  virtual void EndRevokedOperations() = 0;

  // Whether its leases go on when one of their NICs is lost. Otherwise they are revoked.
  virtual bool SurvivesDeviceLoss() const { return false; }
  // The lease no longer has `region`, and keeps its others.
  virtual void NotePlacementLost(const Lease& lease, const Region& region,
                                 const Revocation& cause) {}
};

// Something of a higher layer that must last as long as a lease's keys, such as a hold on a name.
class LeaseAttachment {
 public:
  virtual ~LeaseAttachment() = default;
};

struct LeaseOwner {
  std::weak_ptr<LeaseHolder> holder;
  uint64_t client = 0;  // 0 if no client holds it.
  std::string label;
  // Let go of when the lease is dropped, after its regions, on a thread that may block.
  std::shared_ptr<LeaseAttachment> attachment{};
  bool staged = false;  // The client says that the memory is a staging copy.
  bool far = false;     // The memory and each of the lease's NICs are on different NUMA nodes.
};

struct LeaseTerms {
  uint64_t offset = 0;  // In the buffer.
  uint64_t length = 0;
  Access access = 0;
  bool exact = false;
};

// One operation's hold on a lease, which cannot be released meanwhile. Destruction never blocks.
class LeaseUse {
 public:
  LeaseUse() = default;
  LeaseUse(LeaseUse&&) noexcept = default;
  LeaseUse& operator=(LeaseUse other) noexcept {
    lease_.swap(other.lease_);
    return *this;
  }
  ~LeaseUse();

  const Lease* operator->() const { return lease_.get(); }

 private:
  friend class Lease;
  explicit LeaseUse(std::shared_ptr<Lease> lease) : lease_(std::move(lease)) {}

  std::shared_ptr<Lease> lease_;
};

// A hold on a range of a buffer, with one region on each of its devices. Made by RegionCache.
// Thread-safe. Only Release, Drop and the destruction of a lease that had neither may block.
class Lease : public std::enable_shared_from_this<Lease> {
 public:
  using Regions = absl::InlinedVector<std::shared_ptr<const Region>, 1>;

  Lease(std::shared_ptr<RegionCache> cache, Charge charge, Regions regions, const LeaseTerms& terms,
        LeaseOwner owner);
  ~Lease();

  LeaseId id() const { return id_; }
  const LeaseTerms& terms() const { return terms_; }
  const LeaseOwner& owner() const { return owner_; }
  // Without those that it has lost. Never empty.
  Regions regions() const { return Select(~lost_); }

  // Its region in `domain`, or null.
  const Region* RegionIn(const Domain& domain) const;
  // From the byte at `offset` in the lease, which the caller has checked, to the end of its segment
  // or of the lease.
  Segment SegmentAt(const Region& region, uint64_t offset) const;

  // Fails once the lease has been released or revoked.
  absl::StatusOr<LeaseUse> Use();

  // Ends the lease, and returns once the regions that only it held are deregistered. With
  // operations in flight it fails as busy or, with `defer`, leaves that to a worker after the last.
  absl::Status Release(bool defer);

  // The two halves of ending it by force. In between, the caller ends its operations.
  // MarkRevoked returns false if the lease was revoked before.
  bool MarkRevoked() { return (state_.fetch_or(kClosed | kRevoked) & kRevoked) == 0; }
  absl::Status Drop();

  bool revoked() const { return (state_ & kRevoked) != 0; }

 private:
  friend class LeaseUse;
  friend class RegionCache;

  void EndUse();
  Regions Select(uint64_t mask) const;
  // Takes `region` out of regions(), unless it is the last there.
  bool Lose(const Region& region);
  // Of the lost regions or of all, those whose holds the caller is now to give up.
  Regions TakeHolds(bool all);

  static constexpr uint64_t kClosed = 1;    // It takes no new operations.
  static constexpr uint64_t kDeferred = 2;  // The last operation has it dropped.
  static constexpr uint64_t kRevoked = 4;
  static constexpr uint64_t kDropped = 8;
  static constexpr uint64_t kOneUse = 16;

  const LeaseId id_;
  const std::shared_ptr<RegionCache> cache_;
  const Charge charge_;
  const Regions regions_;
  const LeaseTerms terms_;
  std::shared_ptr<LeaseAttachment> attachment_;
  const LeaseOwner owner_;
  std::atomic<uint64_t> state_ = 0;
  // A bit for each of `regions_`, of which there are at most 64.
  std::atomic<uint64_t> lost_ = 0;
  std::atomic<uint64_t> unheld_ = 0;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_LEASE_H_
