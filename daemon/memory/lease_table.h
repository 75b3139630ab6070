#ifndef RDMAREG_DAEMON_MEMORY_LEASE_TABLE_H_
#define RDMAREG_DAEMON_MEMORY_LEASE_TABLE_H_

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/memory/lease.h"

namespace rdmareg {

// One client's leases. A revoked lease stays until the client has been told. Thread-safe.
class LeaseTable {
 public:
  // Fails if the lease has been revoked meanwhile, or the table closed.
  absl::Status Add(const std::shared_ptr<Lease>& lease) ABSL_LOCKS_EXCLUDED(mu_);
  // Never blocks. Another client's lease is as unknown as one that never existed.
  absl::StatusOr<std::shared_ptr<Lease>> Find(LeaseId id) const ABSL_LOCKS_EXCLUDED(mu_);
  bool Contains(LeaseId id) const ABSL_LOCKS_EXCLUDED(mu_);

  // See Lease::Release. Unless it fails as busy, the lease leaves the table.
  absl::Status Release(LeaseId id, bool defer) ABSL_LOCKS_EXCLUDED(mu_);
  // Removes a revoked lease, whose revoker drops it.
  void Forget(LeaseId id) ABSL_LOCKS_EXCLUDED(mu_);
  // Empties the table for good, and returns its leases.
  std::vector<std::shared_ptr<Lease>> Close() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  mutable absl::Mutex mu_;
  absl::flat_hash_map<LeaseId, std::shared_ptr<Lease>> leases_ ABSL_GUARDED_BY(mu_);
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_LEASE_TABLE_H_
