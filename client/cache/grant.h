#ifndef RDMAREG_CLIENT_CACHE_GRANT_H_
#define RDMAREG_CLIENT_CACHE_GRANT_H_

#include <algorithm>
#include <atomic>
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
struct Shard;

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
// guards what changes. All that a hit reads is in the first cache line.
struct alignas(64) Grant {
  // Whether the keys are of the kind asked for, wherever they reach.
  bool Suits(const Query& query) const {
    if (((query.flags ^ flags) & RDMAREG_RELAXED_ORDERING) != 0) return false;
    const Access wanted = query.access | ((query.access & kRemoteModify) != 0 ? kLocalWrite : 0);
    if ((query.flags & RDMAREG_LOCAL_WRITE_IF_POSSIBLE) == 0) {
      if (access != wanted) return false;
    } else if (access != (wanted | kLocalWrite) &&
               (access != wanted || (flags & RDMAREG_LOCAL_WRITE_IF_POSSIBLE) == 0)) {
      return false;
    }
    return query.devices.empty() ? !names_devices : IsOn(query.devices);
  }

  bool IsOn(std::span<const char* const> devices) const;

  uintptr_t start = 0;  // The address of its first byte, if the buffer has one.
  uint64_t length = 0;
  Client* client = nullptr;
  // A shard that holds it, so that a release from any other knows itself not to be the last.
  // Meaningless while it is kept.
  Shard* home = nullptr;
  const Buffer* checked = nullptr;  // The buffer, if each hit must ask it.
  uint32_t slot = 0;
  Access access = 0;   // As granted.
  uint32_t flags = 0;  // As requested.
  bool names_devices = false;
  bool kept = false;
  std::atomic<bool> recently_used = false;

  bool exact = false;
  bool whole = false;     // It covers its buffer, and so serves any range that need not be exact.
  bool findable = false;  // It belongs in the index whenever its keys are live.
  bool indexed = false;
  bool revoked = false;
  bool retiring = false;  // Its last lease is being released.

  std::shared_ptr<Client> owner;  // Keeps `client` alive.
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
