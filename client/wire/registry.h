// The calls of the Registry service. Each blocks for the daemon unless it says otherwise.
#ifndef RDMAREG_CLIENT_WIRE_REGISTRY_H_
#define RDMAREG_CLIENT_WIRE_REGISTRY_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/wire/connection.h"
#include "client/wire/keys.h"
#include "proto/access.h"
#include "rdmareg/core.h"

namespace rdmareg::client {

// Whether a lease with this access and these flags has keys that reach only its own bytes.
constexpr bool WantsExact(Access access, uint32_t flags) {
  return (flags & (RDMAREG_EXACT | RDMAREG_EXCLUSIVE)) != 0 ||
         ((access & kRemoteModify) != 0 && (flags & RDMAREG_INEXACT) == 0);
}

// How the caller wants a range registered: a checked copy of rdmareg_register_options.
struct RegisterOptions {
  bool has(uint32_t flag) const { return (flags & flag) != 0; }
  bool exact() const { return WantsExact(access, flags); }
  bool remote() const { return (access & ~kLocalWrite) != 0; }

  Access access = 0;
  uint32_t flags = RDMAREG_LOCAL_WRITE_IF_POSSIBLE;
  std::vector<std::string> devices;
  std::string label;
};

// A range of a file descriptor to register. It borrows all that it refers to.
struct RegisterItem {
  int fd = -1;
  uint64_t offset = 0;
  uint64_t length = 0;
  const RegisterOptions* options = nullptr;
  const char* near = "";
  bool read_only = false;
  bool strict = false;  // Relaxed ordering is left out, even if the options ask for it.
  bool staged = false;
  Result<Keys> keys = Status();
};

// Fills in each item's `keys`, in few round trips.
void RegisterItems(Connection& connection, std::span<RegisterItem> items);

// One result for each lease. Those that are gone already, or whose connection is, count as
// released. Whatever a failed call leaves is released when the daemon gets to it.
std::vector<Status> ReleaseLeases(Connection& connection, std::span<const uint64_t> ids,
                                  bool defer);
// Releases leases that nobody is waiting for. Never blocks.
void PostRelease(Connection& connection, std::span<const uint64_t> ids);

// It owns all that the C struct points to.
struct Description : rdmareg_description {
  virtual ~Description() = default;
};
Result<std::unique_ptr<Description>> Describe(Connection& connection, const char* near);

// Allocating this much in vain costs little, so it is done without asking for BytesLeft.
inline constexpr uint64_t kBytesWithoutAsking = 16 << 20;
// How many more bytes of host memory the tenant may pin.
Result<uint64_t> BytesLeft(Connection& connection);
// Refuses a large allocation of host memory that the daemon would not register anyway.
Status CheckQuota(Connection& connection, uint64_t length);

struct Event {
  bool ends_keys() const {
    return kind == RDMAREG_EVENT_LEASE_REVOKED || kind == RDMAREG_EVENT_PLACEMENT_LOST;
  }

  uint32_t kind = 0;  // RDMAREG_EVENT_*
  uint32_t port = 0;
  uint64_t id = 0;
  std::string device;
  std::string message;
};

struct EventBatch {
  std::vector<Event> events;
  bool more = false;
  uint64_t generation = 0;  // Unless there are more, its revocations have all been delivered.
};

// `late` gets the events of a reply that comes after the timeout, before any later call returns.
Result<EventBatch> TakeEvents(Connection& connection, std::function<void(std::vector<Event>)> late);

// What a direct-mode client needs in order to import a verbs context.
struct DirectHandles {
  const char* device;  // From InternDevice.
  PrivateFd context;
  uint32_t pd;
};
// The empty name is the default device's.
Result<DirectHandles> OpenDirect(Connection& connection, const std::string& device);

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_WIRE_REGISTRY_H_
