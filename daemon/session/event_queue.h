#ifndef RDMAREG_DAEMON_SESSION_EVENT_QUEUE_H_
#define RDMAREG_DAEMON_SESSION_EVENT_QUEUE_H_

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/mapping.h"
#include "daemon/tenant/quota.h"
#include "proto/reason.h"
#include "proto/status_page.h"

namespace rdmareg {

struct Event {
  // The values of Event.Kind in registry.proto.
  enum class Kind : uint8_t {
    kLeaseRevoked = 1,
    kPortDown = 2,
    kPortUp = 3,
    kGidChanged = 4,
    kDeviceAdded = 5,
    kDeviceRemoved = 6,
    kDeviceFailed = 7,
    kEndpointFailed = 8,
    kEventsLost = 9,
    kPlacementLost = 10,
    kNameChanged = 13,
  };

  bool is_revocation() const { return kind == Kind::kLeaseRevoked || kind == Kind::kPlacementLost; }

  Kind kind{};
  uint64_t id = 0;
  std::string device;
  uint32_t port = 0;
  std::string message;
  Charge charge;  // For a revocation, which may outlast its lease.
};

// What one client has yet to be told, and its status page. Revocations are never lost: each counts
// as a lease until taken, which bounds them. Other events are bounded by kCapacity.
// Thread-safe; no method blocks.
class EventQueue {
 public:
  static constexpr size_t kCapacity = 256;

  struct Taken {
    std::vector<Event> events;
    bool more = false;
    uint64_t generation = 0;
  };

  // `socket` is the client's fd.sock, and must outlive this.
  EventQueue(Mapping status_page, int socket);

  void Post(Event event) ABSL_LOCKS_EXCLUDED(mu_);
  Taken Take(size_t most) ABSL_LOCKS_EXCLUDED(mu_);

  // Shows on the status page that all of the client's keys are dead.
  void MarkEnded(Reason reason) ABSL_LOCKS_EXCLUDED(mu_);
  // Shows on the status page how many Release frames are done, and wakes those who wait for that.
  void MarkReleased(uint32_t frames);

 private:
  proto::StatusPage& page() const { return *status_page_.As<proto::StatusPage>(); }

  const Mapping status_page_;
  const int socket_;
  absl::Mutex mu_;
  std::deque<Event> events_ ABSL_GUARDED_BY(mu_);
  size_t ordinary_ ABSL_GUARDED_BY(mu_) = 0;  // Those that are not revocations.
  bool notified_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_SESSION_EVENT_QUEUE_H_
