#ifndef RDMAREG_CLIENT_CACHE_LEASE_H_
#define RDMAREG_CLIENT_CACHE_LEASE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "client/cache/buffer.h"
#include "client/cache/grant.h"
#include "client/cache/keys.h"
#include "client/support/status.h"

namespace rdmareg::client {

class Client;
struct Shard;

// The object behind rdmareg_lease: a hold on part of a Grant, which is one lease of the daemon's.
// The client makes and frees it. Thread-safe.
class Lease {
 public:
  // What a ring entry or a request needs in order to name the lease's first byte.
  struct Reference {
    uint64_t id;
    uint64_t offset;      // Within the daemon's lease.
    uint64_t connection;  // The serial of the connection on which `id` means something.
  };

  // Each of these fails as stale or revoked unless the keys are live. They make no system call,
  // unless the daemon has revoked something and must be asked what.
  Status Check() const { return Inspect(nullptr, nullptr); }
  // Without `may_ask`, a lease that the daemon may have revoked counts as live.
  Result<Reference> Resolve(std::shared_ptr<const Keys>* keys = nullptr, bool may_ask = true) const;
  Result<std::vector<rdmareg_segment>> Segments(const char* device) const;

  // The whole grant's keys, live or not.
  std::shared_ptr<const Keys> keys() const;

  bool released() const { return grant_ == nullptr; }
  Client& client() const { return *client_; }
  const std::shared_ptr<Buffer>& buffer() const;
  uint64_t length() const { return length_; }
  uint64_t buffer_offset() const;
  void* pointer() const;  // NULL if the buffer has no address.
  Path path() const;
  bool exact() const;

  // A pinned lease has operations in flight: releasing it reports busy, and a deferred release
  // waits for the last Unpin, which then frees the lease and may call the daemon.
  void Pin() { pins_.fetch_add(1, std::memory_order_relaxed); }
  void Unpin();
  // For use under a lock: fails, and leaves the pin, if a deferred release is waiting.
  bool TryUnpin() {
    uint32_t pins = pins_.load(std::memory_order_relaxed);
    while ((pins & kReleaseWanted) == 0) {
      if (pins_.compare_exchange_weak(pins, pins - 1, std::memory_order_release)) return true;
    }
    return false;
  }

 private:
  friend class Cache;
  friend class Client;
  friend class Registration;

  static constexpr uint32_t kReleaseWanted = 1U << 31;  // In `pins_`.

  Status Inspect(Reference* reference, std::shared_ptr<const Keys>* keys,
                 bool may_ask = true) const;

  Grant* grant_ = nullptr;  // NULL once released.
  Client* client_ = nullptr;
  uint32_t slot_ = 0;       // The grant's.
  Shard* shard_ = nullptr;  // Where this hold is counted.
  uint64_t offset_ = 0;
  uint64_t length_ = 0;
  std::atomic<uint32_t> pins_ = 0;
  bool owns_buffer_ = false;  // Its release ends lookups of the buffer, and what is kept of it.
  Lease* next_free_ = nullptr;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_LEASE_H_
