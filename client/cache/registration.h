#ifndef RDMAREG_CLIENT_CACHE_REGISTRATION_H_
#define RDMAREG_CLIENT_CACHE_REGISTRATION_H_

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "client/memory/buffer.h"
#include "client/wire/keys.h"
#include "client/wire/registry.h"

namespace rdmareg::client {

class LeaseOwner;

// The cache neither serves nor offers a registration with one of these.
inline constexpr uint32_t kUncachedFlags = RDMAREG_EXCLUSIVE | RDMAREG_FORCE_STAGING;

// Obtains a buffer's keys again on a new connection.
using Renewal = Result<Keys> (*)(Connection&, Buffer&);

// A registration by pointer, in a form that takes no allocation to make.
struct Query {
  uintptr_t start;
  uint64_t length;
  Access access;
  uint32_t flags;
  std::span<const char* const> devices;
};

// A copy of a registration's keys, which are otherwise four pointers away. It has a device only if
// they form one segment, and need no word from a GPU's driver.
struct SoleSegment {
  const char* device = nullptr;
  uint64_t address = 0;
  uint32_t lkey = 0;
  uint32_t rkey = 0;
};

// One range registered with the daemon, which any number of the program's leases share. The cache's
// lock guards what changes.
struct Registration {
  bool IsOn(std::span<const char* const> devices) const {
    return std::equal(devices.begin(), devices.end(), keys->placements.begin(),
                      keys->placements.end(), [](const char* name, const Placement& placement) {
                        return name != nullptr && std::string_view(name) == placement.device;
                      });
  }

  uintptr_t start = 0;  // The address of its first byte, if the buffer has one.
  uint64_t length = 0;
  uint32_t slot = 0;
  bool kept = false;
  bool exact = false;
  bool whole = false;     // It covers its buffer, and so serves any range that need not be exact.
  bool findable = false;  // It belongs in the index whenever its keys are live.
  bool indexed = false;
  bool revoked = false;
  bool retiring = false;  // Its last lease is being released.

  const char* lost_device = nullptr;  // The NIC whose loss revoked it, from InternDevice.
  std::shared_ptr<LeaseOwner> owner;
  std::shared_ptr<Buffer> buffer;
  uint64_t offset = 0;  // In the buffer.
  RegisterOptions options;
  Renewal renew = nullptr;
  bool named = false;  // It came with a name, so only `renew` can obtain it again.
  std::shared_ptr<const Keys> keys;
  std::list<Registration*>::iterator kept_position;
  std::shared_ptr<void> peer_state;  // The peer layer's, under its lock.
};

using Registrations = std::vector<std::shared_ptr<Registration>>;

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_REGISTRATION_H_
