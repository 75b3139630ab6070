#ifndef RDMAREG_DAEMON_TRANSFER_ENDPOINT_H_
#define RDMAREG_DAEMON_TRANSFER_ENDPOINT_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "daemon/memory/lease_table.h"
#include "daemon/tenant/tenant.h"
#include "daemon/transfer/psn_history.h"
#include "daemon/transfer/ring_thread.h"
#include "daemon/transfer/rings.h"
#include "daemon/transfer/settings.h"

namespace rdmareg {

class RingPoller;

using EndpointId = uint64_t;

// In the order of Endpoint.State in endpoints.proto.
enum class EndpointState : uint8_t { kUnconnected, kConnected, kFailed };

const char* NameOf(EndpointState state);

struct EndpointInfo {
  EndpointId id = 0;
  std::string tenant;
  uint64_t client = 0;  // 0 while no client has it.
  std::string label;
  absl::Time since;
  EndpointState state = EndpointState::kUnconnected;
  absl::Status failure;
  std::string device;
  uint32_t port = 0;
  uint32_t gid_index = 0;
  EndpointAddress address;  // Without the epoch.
  std::optional<EndpointAddress> peer;
  uint32_t path_mtu = 0;
  MessageRules rules;
  uint32_t queue_depth = 0;  // Entries of its send ring that have yet to complete.
};

// Called once for each failure, on any thread. Must not block or call the endpoint.
using FailureListener = std::function<void(const EndpointInfo&)>;

// The client that uses an endpoint.
struct EndpointUser {
  uint64_t client = 0;
  FailureListener on_failure;
  // Without a queue, the endpoint gets no rings. The two pointers must last until Detach has
  // returned.
  std::shared_ptr<CompletionRing> queue;
  std::shared_ptr<RingThread> thread;
  const LeaseTable* leases = nullptr;
  TrafficStats* stats = nullptr;
};

// Returns whether it got the lock in time. Abseil's own timed locks wait for it regardless.
bool LockBefore(absl::Mutex& mutex, absl::Time deadline)
    ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true, mutex);

// A queue pair in a tenant's domain. It serves its peer whether or not a client is attached.
//
// Thread-safe. Unless a method says otherwise, it may block in the driver: call it on a worker.
class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  // Create it with make_shared, then Open it.
  Endpoint(std::shared_ptr<Tenant> tenant, std::shared_ptr<Domain> domain,
           EndpointSettings settings);
  ~Endpoint();

  absl::Status Open() ABSL_LOCKS_EXCLUDED(control_);
  // When it returns, the peer reaches nothing through this endpoint.
  void Close() ABSL_LOCKS_EXCLUDED(control_);

  // Returns the client's descriptors for the new rings. Fails as busy if another client has it.
  absl::StatusOr<std::vector<UniqueFd>> Attach(EndpointUser user) ABSL_LOCKS_EXCLUDED(control_);
  // Ends the client's operations. If the NIC will not let go of them it fails, and the client keeps
  // the endpoint, unless `force` has the queue pair destroyed.
  absl::Status Detach(bool force) ABSL_LOCKS_EXCLUDED(control_);

  // Fails as stale if the endpoint's address cannot be used again. Reset then gives it a new one.
  absl::Status Connect(const EndpointAddress& peer) ABSL_LOCKS_EXCLUDED(control_);
  absl::Status Reset() ABSL_LOCKS_EXCLUDED(control_);
  // If the NIC has an operation on a revoked lease, the endpoint fails and the NIC lets go.
  // If another call is still in the driver at the deadline, a worker sees to that afterwards.
  void EndRevokedOperations(absl::Time deadline) ABSL_LOCKS_EXCLUDED(control_);

  // Brings the tenant's count of its peers' packets up to date, unless another call is under way.
  void CountPeerTraffic() ABSL_LOCKS_EXCLUDED(control_);

  // These never block.
  const std::shared_ptr<Tenant>& tenant() const { return tenant_; }
  EndpointId id() const { return id_; }
  const Device& device() const { return *device_; }
  EndpointInfo Describe() const ABSL_LOCKS_EXCLUDED(mu_);
  void OnDeviceEvent(const DeviceEvent& event) ABSL_LOCKS_EXCLUDED(mu_);
  // The client's session is ending. What its teardown, or the daemon's, does to the operations is
  // not reported, so that they all end for the session's own reason.
  void NoteClientEnded() { client_ended_ = true; }
  // For one that has outlived its client. Until another attaches, it connects itself again whenever
  // it has failed and that is safe.
  void ServeUnattended() ABSL_LOCKS_EXCLUDED(mu_);
  // Has a worker look for a refusal, if it is unattended and its NIC has no event for that. Returns
  // whether it is such an endpoint.
  bool PollUnattended() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  class Pause;

  struct Failure {
    absl::Status status;
    bool refusal = false;  // One side's NIC refused the other's request, so both have failed.
    // The NIC flushed the operations without a reason, which an event may be about to give.
    bool unexplained = false;
  };
  // Where a connection that we stopped ourselves can be taken up, without the peer's help.
  struct ResumePoint {
    SendSequence sequence;
    uint32_t expected_psn;
  };

  // Runs `step` on a worker with `control_` held, unless the endpoint has been closed by then.
  void PostLocked(std::function<void(Endpoint&)> step);

  // Tells the client, and has a worker stop the queue pair. Only the first failure counts.
  void Fail(const Failure& failure) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void FailAfterFlush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Returns whether this is the first failure.
  bool MarkFailed(const Failure& failure) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Tells the client of a failure that was waiting for its explanation.
  void Announce() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool LinkWasLost() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // An event may be about an earlier connection, so this asks the queue pair first.
  void FailIfInError(const Failure& failure) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);

  void CountPeerPackets(uint32_t expected_psn) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status CheckOpen() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status DetachLocked(bool force) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  void EndRevokedLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  void StopIfFailed() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  // Connects an unattended endpoint that has failed to its peer again, if it can.
  void Recover() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);

  // These need the poller paused.
  // Takes all work away from the NIC. If that fails, the operations keep their leases.
  absl::Status Stop() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  void EndConnection() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status Clear() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status Start(const EndpointAddress& peer, Connection connection,
                     std::optional<ResumePoint> resume) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status Reroute(bool may_change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);

  const EndpointId id_;
  const std::shared_ptr<Tenant> tenant_;
  const std::shared_ptr<Device> device_;
  std::atomic<bool> revocation_waits_ = false;  // A worker is waiting for `control_` on its behalf.
  std::atomic<bool> poll_waits_ = false;        // Likewise.
  std::atomic<bool> client_ended_ = false;
  PortTraffic& port_stats_;
  std::atomic<uint32_t> queue_depth_ = 0;

  // Held across driver calls, so only callers of this endpoint's blocking methods take it.
  absl::Mutex control_;
  EndpointSettings settings_ ABSL_GUARDED_BY(control_);
  std::vector<Charge> charges_ ABSL_GUARDED_BY(control_);
  std::shared_ptr<Domain> domain_ ABSL_GUARDED_BY(control_);
  std::shared_ptr<CompletionQueue> completions_ ABSL_GUARDED_BY(control_);
  std::unique_ptr<QueuePair> queue_pair_ ABSL_GUARDED_BY(control_);
  bool connected_ ABSL_GUARDED_BY(control_) = false;  // From Start to Stop, even if it has failed.
  bool address_stale_ ABSL_GUARDED_BY(control_) = false;
  uint32_t counted_psn_ ABSL_GUARDED_BY(control_) = 0;  // Of the peer's first uncounted packet.
  PsnHistory history_ ABSL_GUARDED_BY(control_);
  std::optional<ResumePoint> resume_ ABSL_GUARDED_BY(control_);
  SendSequence sequence_;  // It belongs to whoever has the poller, or else to `control_`.
  std::shared_ptr<RingThread> thread_ ABSL_GUARDED_BY(control_);
  std::unique_ptr<RingPoller> poller_ ABSL_GUARDED_BY(control_);

  mutable absl::Mutex mu_ ABSL_ACQUIRED_AFTER(control_);
  EndpointInfo info_ ABSL_GUARDED_BY(mu_);
  Route route_ ABSL_GUARDED_BY(mu_);  // A copy of that in `settings_`.
  FailureListener on_failure_ ABSL_GUARDED_BY(mu_);
  // Of `info_.failure`.
  bool refusal_ ABSL_GUARDED_BY(mu_) = false;
  bool unexplained_ ABSL_GUARDED_BY(mu_) = false;
  absl::Time link_lost_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  bool unattended_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_ENDPOINT_H_
