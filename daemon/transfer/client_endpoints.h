#ifndef RDMAREG_DAEMON_TRANSFER_CLIENT_ENDPOINTS_H_
#define RDMAREG_DAEMON_TRANSFER_CLIENT_ENDPOINTS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/transfer/transfers.h"

namespace rdmareg {

using QueueId = uint64_t;

// One client's endpoints and completion queues. Thread-safe. Only Find and the queue methods are
// sure not to block in the driver.
class ClientEndpoints {
 public:
  // `leases` must outlive this.
  ClientEndpoints(Transfers& transfers, std::shared_ptr<Tenant> tenant, uint64_t client,
                  const LeaseTable& leases, FailureListener on_failure);
  ~ClientEndpoints() { CloseAll(); }

  const TrafficStats& stats() const { return stats_; }

  // Appends the client's descriptors to `fds`.
  absl::StatusOr<QueueId> CreateQueue(uint32_t entries, std::vector<UniqueFd>& fds)
      ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status CloseQueue(QueueId id) ABSL_LOCKS_EXCLUDED(mu_);

  // Makes an endpoint this client's: a new one, or one that was kept for it. Returns the client's
  // descriptors, of which there are none if `queue` is 0.
  absl::StatusOr<std::vector<UniqueFd>> Adopt(EndpointHold endpoint, QueueId queue)
      ABSL_LOCKS_EXCLUDED(mu_);
  // Keep the result for the endpoint to outlive the client.
  absl::StatusOr<EndpointHold> Find(EndpointId id) const ABSL_LOCKS_EXCLUDED(mu_);

  // Call it before the client's leases are ended. It never blocks. See Endpoint::NoteClientEnded.
  void NoteClientEnded() ABSL_LOCKS_EXCLUDED(mu_);

  // These return once the NIC has let go of the operations concerned. If it will not, Close fails
  // and can be repeated.
  absl::Status Close(EndpointId id) ABSL_LOCKS_EXCLUDED(mu_);
  void CloseAll() ABSL_LOCKS_EXCLUDED(mu_);  // Nothing can be added afterwards.
  // Likewise, except that it does not wait long for an endpoint that is stuck in the driver.
  void EndRevokedOperations() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  absl::StatusOr<EndpointUser> UserFor(QueueId queue, const Device& device)
      ABSL_LOCKS_EXCLUDED(mu_);

  Transfers& transfers_;
  const std::shared_ptr<Tenant> tenant_;
  const uint64_t client_;
  const LeaseTable& leases_;
  const FailureListener on_failure_;
  TrafficStats stats_;

  // Held while an endpoint is attached or detached, which is thus never half done for the others.
  absl::Mutex membership_;
  mutable absl::Mutex mu_ ABSL_ACQUIRED_AFTER(membership_);
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
  QueueId next_queue_ ABSL_GUARDED_BY(mu_) = 1;
  std::map<QueueId, std::shared_ptr<CompletionRing>> queues_ ABSL_GUARDED_BY(mu_);
  std::map<EndpointId, EndpointHold> endpoints_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_CLIENT_ENDPOINTS_H_
