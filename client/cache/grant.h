#ifndef RDMAREG_CLIENT_CACHE_GRANT_H_
#define RDMAREG_CLIENT_CACHE_GRANT_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <span>

#include "client/cache/buffer.h"
#include "client/cache/keys.h"
#include "client/cache/request.h"

namespace rdmareg::client {

class Client;
class Connection;

// Obtains a lease again on a new connection.
using Renewal = std::function<Result<Keys>(Connection&)>;

// A registration by pointer, in a form that takes no allocation to make.
struct Query {
  uintptr_t start;
  uint64_t length;
  Access access;
  uint32_t flags;
  std::span<const char* const> devices;
};

// One lease of the daemon's, which any number of the program's leases share. The cache's lock
// guards what changes.
struct Grant {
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

  std::shared_ptr<Client> owner;
  std::shared_ptr<Buffer> buffer;
  uint64_t offset = 0;  // In the buffer.
  Request request;
  Renewal renew;
  bool adopted = false;  // Only `renew` can obtain it again.
  std::shared_ptr<const Keys> keys;
  std::list<Grant*>::iterator kept_position;
};

using Grants = std::vector<std::shared_ptr<Grant>>;

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_GRANT_H_
