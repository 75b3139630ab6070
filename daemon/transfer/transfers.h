#ifndef RDMAREG_DAEMON_TRANSFER_TRANSFERS_H_
#define RDMAREG_DAEMON_TRANSFER_TRANSFERS_H_

#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "daemon/transfer/endpoint.h"
#include "daemon/transfer/ring_threads.h"

namespace rdmareg {

// Owns an endpoint together with its copies, such as a client's and a name's. The last to go closes
// it, so let go on a worker.
using EndpointHold = std::shared_ptr<Endpoint>;

// All of the daemon's endpoints, and the threads that serve them. Thread-safe.
class Transfers {
 public:
  Transfers();
  ~Transfers() { BeginShutdown(); }

  // May block in the driver. `domain` is on the device of the settings' route.
  absl::StatusOr<EndpointHold> Create(std::shared_ptr<Tenant> tenant,
                                      std::shared_ptr<Domain> domain, EndpointSettings settings);

  // Lets go of a hold whose client has detached. That closes the endpoint, which may block, unless
  // something else keeps it to serve its peer.
  void Release(EndpointHold endpoint) ABSL_LOCKS_EXCLUDED(mu_);
  // Call it before the first client is ended, whose teardown could fail another's operations.
  void BeginShutdown() ABSL_LOCKS_EXCLUDED(mu_);

  // Has the workers of that tenant, or of each if it is empty, ask the NICs what peers have sent.
  // Waits for them briefly.
  void CountPeerTraffic(const std::string& tenant) const;

  // These never block.
  void OnDeviceEvent(const DeviceEvent& event);
  std::vector<EndpointInfo> List() const;

  RingThreads& threads() { return threads_; }

 private:
  // Holds may outlive the daemon's other parts, on a worker that hangs in the driver.
  struct Directory {
    absl::Mutex mu;
    std::map<EndpointId, std::shared_ptr<Endpoint>> endpoints ABSL_GUARDED_BY(mu);
    std::set<const Tenant*> counting ABSL_GUARDED_BY(mu);  // Those with a worker at that task.
  };

  std::vector<std::shared_ptr<Endpoint>> All() const;
  void PollUnattended() ABSL_LOCKS_EXCLUDED(mu_);

  const std::shared_ptr<Directory> directory_;
  RingThreads threads_;

  absl::Mutex mu_;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  bool polling_ ABSL_GUARDED_BY(mu_) = false;
  // Started for the first kept endpoint on a NIC that has no event for a refusal.
  std::thread polling_thread_ ABSL_GUARDED_BY(mu_);
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_TRANSFER_TRANSFERS_H_
