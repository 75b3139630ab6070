#ifndef RDMAREG_DAEMON_SESSION_INBOX_H_
#define RDMAREG_DAEMON_SESSION_INBOX_H_

#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "daemon/tenant/tenant.h"

namespace rdmareg {

// The descriptors that one client has sent and no call has taken. Thread-safe. Only Take blocks.
class Inbox {
 public:
  // By id: the descriptor, or why it is missing. Destroy it on a worker.
  using Taken = std::map<uint64_t, absl::StatusOr<TenantFd>>;

  static constexpr uint32_t kWindow = 256;  // Beyond it, the oldest are dropped.
  static constexpr absl::Duration kLifetime = absl::Seconds(30);
  static constexpr absl::Duration kArrivalTimeout = absl::Seconds(2);

  explicit Inbox(Tenant& tenant) : tenant_(tenant) {}

  // Takes the descriptors of one frame. Those over the quota are closed, and Take then fails
  // for them. Fails if an id is outstanding already.
  absl::Status Deliver(uint64_t first_id, std::vector<UniqueFd> fds) ABSL_LOCKS_EXCLUDED(mu_);
  // Notes descriptors that the kernel could not hand over.
  void NoteLost(uint64_t first_id, uint32_t count) ABSL_LOCKS_EXCLUDED(mu_);

  // The two sockets race, so this waits up to kArrivalTimeout for descriptors that have yet to
  // arrive.
  Taken Take(std::span<const uint64_t> ids) ABSL_LOCKS_EXCLUDED(mu_);

  // Drops those older than kLifetime, and returns whether any are left.
  bool Expire() ABSL_LOCKS_EXCLUDED(mu_);
  // Drops all, now and from now on.
  void Close() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct PendingFd {
    uint64_t id;
    absl::Time arrived;
    absl::StatusOr<TenantFd> fd;
  };

  void Add(uint64_t id, absl::StatusOr<TenantFd> fd) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool DropOlderThan(absl::Time time) ABSL_LOCKS_EXCLUDED(mu_);

  Tenant& tenant_;
  absl::Mutex mu_;
  absl::CondVar arrival_;
  std::list<PendingFd> pending_ ABSL_GUARDED_BY(mu_);  // Oldest first.
  absl::flat_hash_map<uint64_t, std::list<PendingFd>::iterator> by_id_ ABSL_GUARDED_BY(mu_);
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_INBOX_H_
