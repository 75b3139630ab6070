#ifndef RDMAREG_CLIENT_CACHE_LEASE_H_
#define RDMAREG_CLIENT_CACHE_LEASE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "client/cache/registration.h"
#include "client/support/fork.h"

namespace rdmareg::client {

class Cache;
class Lease;
struct Shard;

// What leases need of whoever talks to the daemon for their cache. They keep it alive.
class LeaseOwner {
 public:
  // Tells the cache what the daemon has revoked, or that the connection has ended.
  virtual Status FetchRevocations() = 0;
  // Carries out a release that was put off until the lease's last operation. Never blocks.
  virtual void ReleaseUnpinned(Lease& lease) = 0;

  const ForkStamp& stamp() const { return stamp_; }

 protected:
  ~LeaseOwner() = default;

 private:
  const ForkStamp stamp_{};
};

// Tells the program that a lease's memory is its own again. See rdmareg_release_async.
struct ReleaseCallback {
  void operator()() const {
    if (function != nullptr) function(context);
  }

  void (*function)(void*) = nullptr;
  void* context = nullptr;
};

// The object behind rdmareg_lease: a hold on part of a Registration. The cache makes and frees it.
// Thread-safe.
class Lease {
 public:
  // What a ring entry or a request needs in order to name the lease's first byte.
  struct Reference {
    uint64_t id;
    uint64_t offset;      // Within the registration.
    uint64_t connection;  // The serial of the connection on which `id` means something.
  };

  // Fails as stale or revoked unless the keys are live. It makes no system call, unless the daemon
  // has revoked something and must be asked what. Without `may_ask` the lease then passes, and the
  // daemon refuses an operation on it if it was among them.
  Result<Reference> Resolve(std::shared_ptr<const Keys>* keys = nullptr, bool may_ask = true) const;
  // Fails as stale if the program has unmapped these bytes of the lease.
  Status CheckMapped(uint64_t offset, uint64_t length) const {
    return buffer()->CheckMapped(buffer_offset() + offset, length);
  }
  // Both, for all of it.
  Status Check(std::shared_ptr<const Keys>* keys = nullptr) const;
  Result<std::vector<rdmareg_segment>> Segments(const char* device) const;

  // The whole registration's keys, live or not.
  std::shared_ptr<const Keys> keys() const;
  // Once Resolve has failed as revoked: the NIC whose loss did that, or NULL for any other cause.
  const char* lost_device() const;

  bool released() const { return registration_ == nullptr; }
  LeaseOwner& owner() const { return *owner_; }
  const std::shared_ptr<Buffer>& buffer() const { return registration_->buffer; }
  uint64_t length() const { return length_; }
  uint64_t buffer_offset() const { return registration_->offset + offset_; }
  uint64_t registration_offset() const { return registration_->offset; }
  std::shared_ptr<void>& peer_state() const { return registration_->peer_state; }
  // NULL if the buffer has no address.
  void* pointer() const {
    return registration_->start == 0 ? nullptr : gpu::AsPointer(registration_->start + offset_);
  }
  Path path() const { return buffer()->path; }
  bool exact() const { return registration_->exact && length_ == registration_->length; }
  bool named() const { return registration_->named; }

  // Whether its release ends lookups of the buffer, and what is kept of it.
  bool owns_buffer() const { return owns_buffer_; }
  void OwnBuffer() { owns_buffer_ = true; }

  // A pinned lease has operations in flight, so it cannot be released yet.
  bool pinned() const { return pins_.load(std::memory_order_acquire) != 0; }
  void Pin() { pins_.fetch_add(1, std::memory_order_relaxed); }
  // Hold no lock: it may release the lease, and call the program.
  void Unpin();
  // For use under a lock: fails, and leaves the pin, if a release is waiting.
  bool TryUnpin() {
    uint32_t pins = pins_.load(std::memory_order_relaxed);
    while ((pins & kReleaseWanted) == 0) {
      if (pins_.compare_exchange_weak(pins, pins - 1, std::memory_order_release)) return true;
    }
    return false;
  }
  // Leaves the release to the last Unpin, or returns false if the lease is not pinned.
  bool ReleaseWhenUnpinned(ReleaseCallback done);
  ReleaseCallback release_callback() const { return done_; }

 private:
  friend class Cache;

  static constexpr uint32_t kReleaseWanted = 1U << 31;  // In `pins_`.

  Registration* registration_ = nullptr;  // NULL once released.
  LeaseOwner* owner_ = nullptr;
  Shard* shard_ = nullptr;  // Where this hold is counted.
  uint32_t slot_ = 0;       // The registration's.
  std::atomic<uint32_t> pins_ = 0;
  uint64_t offset_ = 0;
  uint64_t length_ = 0;
  SoleSegment found_;
  uint64_t found_in_ = 0;  // The edition of the index in which a hit found that, or 0.
  Lease* next_free_ = nullptr;
  bool owns_buffer_ = false;
  Cache* cache_ = nullptr;
  ReleaseCallback done_;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_LEASE_H_
