// A client's registrations and the leases on them. Thread-safe, and never blocks: a method that
// ends registrations returns them, for the caller to tell the daemon and to destroy outside the
// lock.
//
// A hit and its release write only to their thread's shard, so a registration's leases are not
// counted in any one place. Instead, one of the shards that hold it is marked as its owner, and
// only a release that empties that shard has to look at the others.
#ifndef RDMAREG_CLIENT_CACHE_CACHE_H_
#define RDMAREG_CLIENT_CACHE_CACHE_H_

#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "client/cache/index.h"
#include "client/cache/keep_list.h"
#include "client/cache/lease.h"
#include "client/cache/registration.h"
#include "client/cache/shards.h"
#include "client/wire/connection.h"

namespace rdmareg::client {

class Cache {
 public:
  enum class Validity { kLive, kStale, kRevoked, kUnknown /* Fetch the daemon's events. */ };

  struct Hit {
    Lease* lease = nullptr;
    bool must_check = false;  // Its buffer has yet to confirm it.
    bool must_keep = false;
  };

  Cache(LeaseOwner& owner, uint64_t keep_count, uint64_t keep_bytes)
      : owner_(owner), kept_(keep_count, keep_bytes) {}

  // Also misses if the status pages show that any key may have died.
  [[gnu::always_inline]] Hit Find(const Query& query) {
    Shard& shard = shards_.Mine();
    const Shards::Reader lock(shards_, shard);
    if (!Current()) return {};
    const IndexEntry* const found = index_.Find(query);
    if (found == nullptr) return {};
    const IndexEntry entry = *found;  // Or each store below would have it read again.
    ++shard.hits;
    Lease* const lease = Hold(shard, entry.registration, entry.slot, query.start - entry.start,
                              query.length, Shard::kUsed);
    lease->found_ = entry.segment;
    lease->found_in_ = edition_;
    return {lease, entry.checked, (query.flags & RDMAREG_KEEP) != 0 && !entry.kept};
  }

  // Frees `lease` if that is sure to leave its registration in place.
  [[gnu::always_inline]] bool TryDrop(Lease& lease) {
    const Shards::Reader lock(shards_, *lease.shard_);
    if (EmptiesOwner(lease)) return false;
    Free(lease);
    return true;
  }

  // Fills `segment` from what the lease's hit found, if that still holds. `device` may be NULL.
  [[gnu::always_inline]] bool TrySegment(const Lease& lease, const char* device,
                                         rdmareg_segment& segment) {
    const Shards::Reader lock(shards_, *lease.shard_);
    const SoleSegment& sole = lease.found_;
    if (lease.found_in_ != edition_ || sole.device == nullptr || !Current()) return false;
    if (device != nullptr && std::strcmp(device, sole.device) != 0) return false;
    segment = {sole.address + lease.offset_, lease.length_, sole.lkey, sole.rkey};
    return true;
  }

  // Frees `lease` and returns NULL, unless it is its registration's last. Then no new lease can
  // find the registration, its keys are returned, and the caller must follow with Retire or
  // Restore.
  std::shared_ptr<const Keys> Drop(Lease& lease);
  std::shared_ptr<Registration> Retire(Lease& lease);
  void Restore(Lease& lease);

  // Takes a new registration and returns its first lease.
  Lease* Add(std::shared_ptr<Registration> registration, uint64_t offset, uint64_t length);
  // Another lease on the registration of `lease`. It was counted as a miss, and now is a hit.
  Lease* Share(const Lease& lease, uint64_t offset, uint64_t length);
  // Takes back the count of a hit that its buffer did not confirm.
  void Discount(const Lease& lease);
  void CountMiss() { ++misses_; }

  // Each of these returns the registrations that it ended.
  Registrations Keep(const Lease& lease);
  Registrations Flush();
  Registrations Forget(const Buffer& buffer);  // Its registrations can no longer be found or kept.
  // Acts on those of the events that end keys.
  Registrations Revoke(const Connection& connection, std::span<const Event> events);
  // Makes every registration stale, or revoked if the last connection was. `next` may be NULL.
  Registrations Attach(std::shared_ptr<Connection> next);

  // All revocations up to `generation` have been passed to Revoke.
  void CatchUp(const Connection& connection, uint64_t generation);
  bool Behind();

  Registrations Stale();
  // Returns false if the registration no longer needs them.
  bool Renew(Registration& registration, std::shared_ptr<const Keys> keys);
  std::vector<uint64_t> LiveIds();

  // Fills `reference` unless the lease is stale or revoked, and `keys` in any case. Either may be
  // NULL.
  Validity Inspect(const Lease& lease, Lease::Reference* reference,
                   std::shared_ptr<const Keys>* keys);

  const char* LostDevice(const Lease& lease);

  std::shared_ptr<Connection> connection();
  rdmareg_statistics statistics();

 private:
  [[gnu::always_inline]] bool Current() const RDMAREG_REQUIRES_SHARED(shards_) {
    return connection_ != nullptr && connection_->alive() &&
           connection_->generation() == generation_;
  }
  [[gnu::always_inline]] Lease* Hold(Shard& shard, Registration* registration, uint32_t slot,
                                     uint64_t offset, uint64_t length, uint32_t marks = 0)
      RDMAREG_REQUIRES_SHARED(shards_) {
    if (shard.free_leases == nullptr || slot >= shard.holds.size()) Grow(shard, slot);
    uint32_t& holds = shard.holds[slot];
    Lease* const lease = std::exchange(shard.free_leases, shard.free_leases->next_free_);
    lease->registration_ = registration;
    lease->slot_ = slot;
    lease->offset_ = offset;
    lease->length_ = length;
    holds = (holds + 1) | marks;
    return lease;
  }
  [[gnu::cold]] void Grow(Shard& shard, uint32_t slot);
  bool Attached(const Keys& keys) const RDMAREG_REQUIRES_SHARED(shards_);
  static bool EmptiesOwner(const Lease& lease) {
    return (lease.shard_->holds[lease.slot_] & ~Shard::kUsed) == (Shard::kOwner | 1);
  }
  [[gnu::always_inline]] static void Free(Lease& lease) {
    Shard& shard = *lease.shard_;
    --shard.holds[lease.slot_];
    lease.registration_ = nullptr;
    lease.owns_buffer_ = false;
    lease.found_in_ = 0;
    lease.next_free_ = std::exchange(shard.free_leases, &lease);
  }

  // Returns whether any shard had one of `bits`.
  bool ClearBits(const Registration& registration, uint32_t bits) RDMAREG_REQUIRES(shards_);
  void Install(Registration& registration, std::shared_ptr<const Keys> keys)
      RDMAREG_REQUIRES(shards_);
  void Apply(const Event& event, Registration& registration) RDMAREG_REQUIRES(shards_);
  void Reindex(Registration& registration) RDMAREG_REQUIRES(shards_);
  Shard* FindHolder(const Registration& registration, const Shard* except) const
      RDMAREG_REQUIRES(shards_);
  void Unkeep(Registration& registration, Registrations& ended) RDMAREG_REQUIRES(shards_);
  std::shared_ptr<Registration> Remove(Registration& registration) RDMAREG_REQUIRES(shards_);

  LeaseOwner& owner_;
  Shards shards_;
  std::shared_ptr<Connection> connection_ RDMAREG_GUARDED_BY(shards_);
  uint64_t generation_ RDMAREG_GUARDED_BY(shards_) = 0;
  Index index_ RDMAREG_GUARDED_BY(shards_);
  uint64_t edition_ RDMAREG_GUARDED_BY(shards_) = 1;  // Rises whenever an entry leaves the index.
  KeepList kept_ RDMAREG_GUARDED_BY(shards_);
  Registrations slots_ RDMAREG_GUARDED_BY(shards_);
  std::vector<uint32_t> free_slots_ RDMAREG_GUARDED_BY(shards_);
  std::unordered_map<uint64_t, Registration*> by_id_
      RDMAREG_GUARDED_BY(shards_);  // On this connection.
  std::unordered_map<const Buffer*, std::unordered_set<Registration*>> findable_
      RDMAREG_GUARDED_BY(shards_);
  // One thread can learn of a revocation before another has read the reply that granted the lease.
  std::unordered_multimap<uint64_t, Event> revoked_early_ RDMAREG_GUARDED_BY(shards_);
  uint64_t evictions_ RDMAREG_GUARDED_BY(shards_) = 0;
  std::atomic<uint64_t> misses_ = 0;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_CACHE_H_
