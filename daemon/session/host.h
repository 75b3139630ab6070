#ifndef RDMAREG_DAEMON_SESSION_HOST_H_
#define RDMAREG_DAEMON_SESSION_HOST_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "daemon/device/device.h"
#include "daemon/device/device_set.h"
#include "daemon/device/topology.h"
#include "daemon/io/event_loop.h"
#include "daemon/session/clients.h"
#include "daemon/session/pages.h"
#include "daemon/session/tenants.h"
#include "daemon/transfer/transfers.h"

namespace rdmareg {

// The devices that take no new work. They go by name, so that a NIC stays drained through a reset.
// Thread-safe.
class DrainedDevices {
 public:
  void Set(const std::string& device, bool draining) {
    absl::MutexLock lock(&mu_);
    if (draining) {
      names_.insert(device);
    } else {
      names_.erase(device);
    }
  }
  bool Contains(const std::string& device) const {
    absl::MutexLock lock(&mu_);
    return names_.contains(device);
  }
  std::set<std::string> All() const {
    absl::MutexLock lock(&mu_);
    return names_;
  }

 private:
  mutable absl::Mutex mu_;
  std::set<std::string> names_ ABSL_GUARDED_BY(mu_);
};

// What all services share. Each member says which threads may use it.
struct Host {
  const uint64_t epoch;
  const absl::Time since;
  EventLoop& loop;
  const Liveness& liveness;
  DeviceSet& devices;
  Tenants tenants;
  Topology topology{};
  DrainedDevices drained{};
  Transfers transfers{};
  Clients clients{};
  std::atomic<bool> draining = false;  // It takes no new clients.
  std::atomic<bool> trim_pending = false;
};

// Logs the event and tells the clients that may use its device. If the device is lost, each
// tenant's workers end its regions there. Never blocks.
void HandleDeviceEvent(Host& host, const DeviceEvent& event);

// Has the free pages of the heap returned to the kernel, which malloc does only for those at its
// end. That takes a walk over the heap, so requests that come close together share one. Never
// blocks.
void TrimHeapSoon(Host& host);

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_HOST_H_
