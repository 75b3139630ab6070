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
};

// Called once for each failure, on any thread. Must not block or call the endpoint.
using FailureListener = std::function<void(const EndpointInfo&)>;

// The client that uses an endpoint.
struct EndpointUser {
  uint64_t client = 0;
  FailureListener on_failure;
  // Without a queue, the endpoint gets no rings. `leases` must last until Detach has returned.
  std::shared_ptr<CompletionRing> queue;
  std::shared_ptr<RingThread> thread;
  const LeaseTable* leases = nullptr;
};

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
  // Operations that the NIC still has can only be ended by making the endpoint fail.
  void Detach() ABSL_LOCKS_EXCLUDED(control_);

  absl::Status Connect(const EndpointAddress& peer) ABSL_LOCKS_EXCLUDED(control_);
  absl::Status Reset() ABSL_LOCKS_EXCLUDED(control_);
  // If the NIC has an operation on a revoked lease, the endpoint fails and the NIC lets go.
  // If another call is still in the driver at the deadline, a worker sees to that afterwards.
  void EndRevokedOperations(absl::Time deadline) ABSL_LOCKS_EXCLUDED(control_);

  // These never block.
  EndpointId id() const { return id_; }
  const Device& device() const { return *device_; }
  EndpointInfo Describe() const ABSL_LOCKS_EXCLUDED(mu_);
  // Tells the client, and has a worker flush the operations.
  void Fail(const absl::Status& why) ABSL_LOCKS_EXCLUDED(mu_);
  // Fails if it is connected through a GID, LID or P_Key that has changed.
  void CheckAddress() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  class Pause;

  // Returns whether this is the first failure.
  bool MarkFailed(const absl::Status& why) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status CheckOpen() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  void DetachLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  void EndRevokedLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  // These need the poller paused.
  absl::Status Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status Clear() ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);
  absl::Status Reroute(bool may_change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(control_);

  const EndpointId id_;
  const std::shared_ptr<Tenant> tenant_;
  const std::shared_ptr<Device> device_;
  std::atomic<bool> revocation_waits_ = false;  // A worker is waiting for `control_` on its behalf.

  // Held across driver calls, so only callers of this endpoint's blocking methods take it.
  absl::Mutex control_;
  EndpointSettings settings_ ABSL_GUARDED_BY(control_);
  std::vector<Charge> charges_ ABSL_GUARDED_BY(control_);
  std::shared_ptr<Domain> domain_ ABSL_GUARDED_BY(control_);
  std::shared_ptr<CompletionQueue> completions_ ABSL_GUARDED_BY(control_);
  std::unique_ptr<QueuePair> queue_pair_ ABSL_GUARDED_BY(control_);
  std::shared_ptr<RingThread> thread_ ABSL_GUARDED_BY(control_);
  std::unique_ptr<RingPoller> poller_ ABSL_GUARDED_BY(control_);

  mutable absl::Mutex mu_ ABSL_ACQUIRED_AFTER(control_);
  EndpointInfo info_ ABSL_GUARDED_BY(mu_);
  Route route_ ABSL_GUARDED_BY(mu_);  // A copy of that in `settings_`.
  FailureListener on_failure_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_ENDPOINT_H_
