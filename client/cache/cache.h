// A client's grants and the leases on them. Thread-safe, and never blocks: a method that ends
// grants returns them, for the caller to tell the daemon and to destroy outside the lock.
//
// A hit and its release write only to their thread's shard. So no count of a grant's leases exists
// in one place; instead one shard that holds the grant is marked as its home, and only a release
// that empties that shard has to look at the others.
#ifndef RDMAREG_CLIENT_CACHE_CACHE_H_
#define RDMAREG_CLIENT_CACHE_CACHE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "client/cache/grant.h"
#include "client/cache/index.h"
#include "client/cache/keep_list.h"
#include "client/cache/lease.h"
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

  Cache(Client& client, uint64_t keep_count, uint64_t keep_bytes)
      : client_(client), kept_(keep_count, keep_bytes) {}

  // Also misses if the status pages show that any key may have died.
  [[gnu::always_inline]] Hit Find(const Query& query) {
    Shard& shard = shards_.Mine();
    const Shards::Reader lock(shards_, shard);
    if (!Current()) return {};
    const Listing* const found = index_.Find(query);
    if (found == nullptr) return {};
    const Listing listing = *found;  // Or each store below would have it read again.
    ++shard.hits;
    return {Hold(shard, listing.grant, listing.slot, query.start - listing.start, query.length,
                 Shard::kUsed),
            listing.checked, (query.flags & RDMAREG_KEEP) != 0 && !listing.kept};
  }

  // Frees `lease` if that is sure to leave its grant in place.
  [[gnu::always_inline]] bool TryDrop(Lease& lease) {
    const Shards::Reader lock(shards_, *lease.shard_);
    if (EmptiesHome(lease)) return false;
    Free(lease);
    return true;
  }

  // Frees `lease` and returns NULL, unless it is its grant's last. Then no new lease can find the
  // grant, its keys are returned, and the caller must follow with Retire or Restore.
  std::shared_ptr<const Keys> Drop(Lease& lease);
  std::shared_ptr<Grant> Retire(Lease& lease);
  void Restore(Lease& lease);

  // Takes a new grant and returns its first lease.
  Lease* Add(std::shared_ptr<Grant> grant, uint64_t offset, uint64_t length);
  // Another lease on the grant of `lease`, counted as a hit.
  Lease* Share(const Lease& lease, uint64_t offset, uint64_t length);
  // Takes back the count of a hit that its buffer did not confirm.
  void Discount(const Lease& lease);

  // Each of these returns the grants that it ended.
  Grants Keep(const Lease& lease);
  Grants Flush();
  Grants Forget(const Buffer& buffer);  // Its grants can no longer be found or kept.
  Grants Revoke(const Connection& connection, std::span<const uint64_t> ids);
  // Makes every grant stale, or revoked if the last connection was. `next` may be NULL.
  Grants Attach(std::shared_ptr<Connection> next);

  // All revocations up to `generation` have been passed to Revoke.
  void CatchUp(const Connection& connection, uint64_t generation);
  bool Behind();

  Grants Stale();
  // Returns false if the grant no longer needs them.
  bool Renew(Grant& grant, std::shared_ptr<const Keys> keys);
  std::vector<uint64_t> LiveIds();

  // Fills `reference` if the lease is live, and `keys` in any case. Either may be NULL.
  Validity Inspect(const Lease& lease, Lease::Reference* reference,
                   std::shared_ptr<const Keys>* keys);

  std::shared_ptr<Connection> connection();
  rdmareg_statistics statistics();

 private:
  // All of these need the lock, and those below Free the writer's.
  [[gnu::always_inline]] bool Current() const {
    return connection_ != nullptr && connection_->alive() &&
           connection_->generation() == generation_;
  }
  [[gnu::always_inline]] Lease* Hold(Shard& shard, Grant* grant, uint32_t slot, uint64_t offset,
                                     uint64_t length, uint32_t marks = 0) {
    if (shard.free_leases == nullptr || slot >= shard.holds.size()) Grow(shard, slot);
    uint32_t& holds = shard.holds[slot];
    Lease* const lease = std::exchange(shard.free_leases, shard.free_leases->next_free_);
    lease->grant_ = grant;
    lease->slot_ = slot;
    lease->offset_ = offset;
    lease->length_ = length;
    holds = (holds + 1) | marks;
    return lease;
  }
  [[gnu::cold]] void Grow(Shard& shard, uint32_t slot);
  bool Attached(const Keys& keys) const;
  static bool EmptiesHome(const Lease& lease) {
    return (lease.shard_->holds[lease.slot_] & ~Shard::kUsed) == (Shard::kHome | 1);
  }
  [[gnu::always_inline]] static void Free(Lease& lease) {
    Shard& shard = *lease.shard_;
    --shard.holds[lease.slot_];
    lease.grant_ = nullptr;
    lease.owns_buffer_ = false;
    lease.next_free_ = std::exchange(shard.free_leases, &lease);
  }

  // Returns whether any shard had one of `bits`.
  bool ClearBits(const Grant& grant, uint32_t bits);
  void Install(Grant& grant, std::shared_ptr<const Keys> keys);
  void Reindex(Grant& grant);
  Shard* FindHolder(const Grant& grant, const Shard* except) const;
  void Unkeep(Grant& grant, Grants& ended);
  std::shared_ptr<Grant> Remove(Grant& grant);

  Client& client_;
  Shards shards_;  // Guards the rest.
  std::shared_ptr<Connection> connection_;
  uint64_t generation_ = 0;
  Index index_;
  KeepList kept_;
  Grants slots_;
  std::vector<uint32_t> free_slots_;
  std::unordered_map<uint64_t, Grant*> by_id_;  // On this connection.
  std::unordered_map<const Buffer*, std::unordered_set<Grant*>> findable_;
  // One thread can learn of a revocation before another has read the reply that granted the lease.
  std::unordered_set<uint64_t> revoked_early_;
  uint64_t evictions_ = 0;
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_CACHE_CACHE_H_
