#ifndef RDMAREG_DAEMON_MEMORY_REGION_CACHE_H_
#define RDMAREG_DAEMON_MEMORY_REGION_CACHE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "daemon/memory/buffers.h"
#include "daemon/memory/lease.h"
#include "daemon/memory/region.h"
#include "daemon/memory/region_index.h"
#include "daemon/tenant/tenant.h"

namespace rdmareg {

enum class Sharing : uint8_t {
  kDefault,    // Exact with remote write or atomic access, else any.
  kAny,        // Any region that contains the range.
  kExact,      // Only a region of equal bounds.
  kExclusive,  // A region of its own.
};

struct LeaseRequest {
  uint64_t offset = 0;
  uint64_t length = 0;
  Access access = 0;
  Sharing sharing = Sharing::kDefault;
  bool relaxed = false;
};

enum class RegionState : uint8_t {
  kRegistering,
  kLive,
  kDeregistering,
  kStuck,  // The driver refused to deregister it. It stays charged, and Revoke tries again.
};

const char* NameOf(RegionState state);

// One tenant's regions. A region lives from its first lease to its last, and no longer: an idle one
// would keep its rkey valid and its memory allocated.
//
// Thread-safe. Acquire, Share and Revoke may block in the driver, and hold no lock while they do.
// Create it with make_shared.
class RegionCache : public std::enable_shared_from_this<RegionCache> {
 public:
  struct Listing {
    std::shared_ptr<const Region> region;
    RegionState state;
  };

  explicit RegionCache(std::shared_ptr<Tenant> tenant);

  Tenant& tenant() const { return *tenant_; }

  // A lease with a region in each of `domains`. On failure nothing is left registered or charged.
  absl::StatusOr<std::shared_ptr<Lease>> Acquire(const Source& source, LeaseRequest request,
                                                 std::span<const std::shared_ptr<Domain>> domains,
                                                 LeaseOwner owner) ABSL_LOCKS_EXCLUDED(mu_);

  // Another lease on the same range and regions, with at most the same access. Narrower access
  // limits the holder's own operations; the keys stay as they are.
  absl::StatusOr<std::shared_ptr<Lease>> Share(const Lease& original, Access access,
                                               LeaseOwner owner) ABSL_LOCKS_EXCLUDED(mu_);

  // Ends the regions and every lease on them: tells the holders, ends their operations, and
  // returns when the NIC can no longer reach the memory. Unknown ids count as ended.
  absl::Status Revoke(std::span<const RegionId> ids, const std::string& why, absl::Time deadline)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Ends the regions on a NIC that has failed or gone. A lease with a region elsewhere loses only
  // that placement, if its holder can do without it. The others are revoked.
  void LoseDevice(const Device& device, const std::string& why) ABSL_LOCKS_EXCLUDED(mu_);

  // From now on, large regions of host memory are made so that other NICs' can share their charge.
  void ExpectSeveralDevices() { buffers_.ShareCharges(); }

  // Snapshots, which never wait for the driver.
  std::vector<Listing> ListRegions() const ABSL_LOCKS_EXCLUDED(mu_);
  std::vector<std::shared_ptr<Lease>> ListLeases() const ABSL_LOCKS_EXCLUDED(mu_);
  size_t region_count() const ABSL_LOCKS_EXCLUDED(mu_);
  size_t lease_count() const ABSL_LOCKS_EXCLUDED(mu_);

 private:
  friend class Lease;

  struct Entry {
    std::shared_ptr<Region> region;
    uint32_t holds = 1;  // Leases, and calls that are about to make one.
    RegionState state = RegionState::kRegistering;
    bool revoked = false;
    bool lost = false;  // It was revoked because its NIC has gone.
  };

  // Takes a hold on a region that serves `spec`, registering one if need be.
  absl::StatusOr<std::shared_ptr<const Region>> Hold(const Source& source, const RegionSpec& spec,
                                                     Sharing sharing,
                                                     const std::shared_ptr<Domain>& domain)
      ABSL_LOCKS_EXCLUDED(mu_);
  // The same in each of `domains`. On failure it has no hold.
  absl::StatusOr<Lease::Regions> HoldAll(const Source& source, const LeaseRequest& request,
                                         std::span<const std::shared_ptr<Domain>> domains)
      ABSL_LOCKS_EXCLUDED(mu_);
  // Null for a miss.
  absl::StatusOr<Entry*> AwaitHit(const RegionSpec& spec, Sharing sharing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Quota& KeyQuota(const Device& device) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status ReleaseHolds(const Lease::Regions& regions) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Deregister(Region& region) ABSL_LOCKS_EXCLUDED(mu_);

  // Attach hands the caller's holds to a new lease, and Detach gives them up.
  absl::StatusOr<std::shared_ptr<Lease>> Attach(Charge charge, Lease::Regions regions,
                                                const LeaseTerms& terms, LeaseOwner owner)
      ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Detach(Lease& lease) ABSL_LOCKS_EXCLUDED(mu_);

  // The steps of Revoke.
  std::vector<std::shared_ptr<Lease>> BeginRevocation(std::span<const RegionId> ids, bool lost)
      ABSL_LOCKS_EXCLUDED(mu_);
  void EndLeases(std::span<const std::shared_ptr<Lease>> leases, std::span<const RegionId> ids,
                 const Revocation& cause) ABSL_LOCKS_EXCLUDED(mu_);
  void RetryIfStuck(RegionId id) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status AwaitEnd(RegionId id, absl::Time deadline) ABSL_LOCKS_EXCLUDED(mu_);

  const std::shared_ptr<Tenant> tenant_;
  Buffers buffers_;
  mutable absl::Mutex mu_;
  absl::CondVar state_changed_;  // A region has left kRegistering or kDeregistering.
  std::map<std::string, std::shared_ptr<Quota>> key_quotas_ ABSL_GUARDED_BY(mu_);
  absl::node_hash_map<RegionId, Entry> entries_ ABSL_GUARDED_BY(mu_);
  RegionIndex shareable_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_set<Lease*> leases_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_REGION_CACHE_H_
