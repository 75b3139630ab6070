#ifndef RDMAREG_DAEMON_SESSION_CLIENT_H_
#define RDMAREG_DAEMON_SESSION_CLIENT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/base/call_once.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "daemon/memory/domains.h"
#include "daemon/memory/lease_table.h"
#include "daemon/session/event_queue.h"
#include "daemon/session/inbox.h"
#include "daemon/session/peer_socket.h"
#include "daemon/transfer/client_endpoints.h"
#include "proto/frames.h"

namespace rdmareg {

struct Host;

// One connected process of a tenant. Everything that it holds ends with it. Thread-safe. It is
// shared through DestroyedOnWorker, so any thread may hold it.
class Client : public LeaseHolder, public std::enable_shared_from_this<Client> {
 public:
  // More than the library can have in flight on its three connections to rpc.sock.
  static constexpr uint64_t kCallAllowance = 128;

  Client(Host& host, std::shared_ptr<const PeerSocket> connection, Mapping status_page,
         uint64_t features);

  uint64_t id() const { return id_; }
  const std::string& token() const { return token_; }
  const Peer& peer() const { return connection_->peer; }
  const std::string& directory() const { return connection_->directory; }
  const std::string& command() const { return command_; }
  absl::Time since() const { return since_; }
  bool direct() const { return (features_ & proto::kFeatureDirect) != 0; }
  bool ended() const { return ended_; }

  // The NUMA node to which the process was confined when this was first asked, or -1. It never
  // changes, so that the client's leases and endpoints go to the same NIC by default. May block.
  int numa_node();

  Host& host() const { return host_; }
  TenantState& state() const { return *connection_->state; }
  Tenant& tenant() const { return *state().tenant; }
  ClientDomains& domains() { return domains_; }
  Inbox& inbox() { return inbox_; }
  EventQueue& events() { return events_; }
  LeaseTable& leases() { return leases_; }
  ClientEndpoints& endpoints() { return endpoints_; }
  // Calls that give something back, and calls that wait for a name, count against these and not
  // against the tenant's `requests`, so that neither kind can keep another call out.
  Quota& release_calls() { return *release_calls_; }
  Quota& waiting_calls() { return *waiting_calls_; }

  // The owner to give a lease that is meant for this client.
  LeaseOwner AsOwner(std::string label) { return {weak_from_this(), id_, std::move(label)}; }
  // Puts such a lease in the client's table and in the audit log.
  absl::Status Grant(const std::shared_ptr<Lease>& lease);

  // Sends one Descriptors frame without blocking, and returns its first id.
  absl::StatusOr<uint64_t> SendDescriptors(std::span<const int> fds);
  // For a Credit frame.
  absl::Status AddCredit(uint32_t count);
  // For a Release frame. Never blocks: one worker at a time takes all the frames that have come.
  void QueueRelease(std::span<const LeaseId> ids) ABSL_LOCKS_EXCLUDED(mu_);

  // Tells the client why, refuses its token from now on, and has a worker call Teardown. Never
  // blocks. Only the first call has an effect.
  void Disconnect(const absl::Status& why);
  // After Disconnect: ends the client's operations, then its leases. Blocks until that is done.
  void Teardown();

  void NoteRevoked(const Lease& lease, const Revocation& cause) override;
  void EndRevokedOperations() override;
  bool SurvivesDeviceLoss() const override {
    return (features_ & proto::kFeaturePlacementLoss) != 0;
  }
  void NotePlacementLost(const Lease& lease, const Region& region,
                         const Revocation& cause) override;

 private:
  void PostRevocation(Event::Kind kind, const Lease& lease, const Revocation& cause);
  void ReleaseQueued() ABSL_LOCKS_EXCLUDED(mu_);

  Host& host_;
  const std::shared_ptr<const PeerSocket> connection_;
  const uint64_t id_;
  const std::string token_;
  const std::string command_;
  const absl::Time since_;
  const uint64_t features_;
  const std::shared_ptr<Quota> release_calls_;
  const std::shared_ptr<Quota> waiting_calls_;

  std::atomic<bool> ended_ = false;
  absl::once_flag torn_down_;
  absl::once_flag located_;
  int numa_node_ = -1;
  std::atomic<uint32_t> uncredited_ = 0;
  std::atomic<uint64_t> next_descriptor_id_ = 1;

  absl::Mutex mu_;
  // Only leases that the client holds get here, each once, so its quota bounds a flood of frames.
  absl::flat_hash_set<LeaseId> queued_releases_ ABSL_GUARDED_BY(mu_);
  uint32_t release_frames_ ABSL_GUARDED_BY(mu_) = 0;
  bool releasing_ ABSL_GUARDED_BY(mu_) = false;

  ClientDomains domains_;
  Inbox inbox_;
  EventQueue events_;
  LeaseTable leases_;
  ClientEndpoints endpoints_;
};

// Sends a Refusal frame on a connection to fd.sock, if there is room for it.
void SendRefusal(int socket, const absl::Status& why);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_CLIENT_H_
