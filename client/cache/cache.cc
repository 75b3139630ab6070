#include "client/cache/cache.h"

#include <algorithm>
#include <utility>

namespace rdmareg::client {

void Cache::Grow(Shard& shard, uint32_t slot) {
  if (slot >= shard.holds.size()) shard.holds.resize(std::max<size_t>(64, 2 * size_t{slot}));
  if (shard.free_leases != nullptr) return;
  shard.free_leases = &shard.leases.emplace_back();
  shard.free_leases->client_ = &client_;
  shard.free_leases->shard_ = &shard;
}

Lease* Cache::Add(std::shared_ptr<Grant> grant, uint64_t offset, uint64_t length) {
  Shard& shard = shards_.Mine();
  const Shards::Writer lock(shards_);
  if (free_slots_.empty()) {
    free_slots_.push_back(static_cast<uint32_t>(slots_.size()));
    slots_.emplace_back();
  }
  grant->slot = free_slots_.back();
  free_slots_.pop_back();
  slots_[grant->slot] = grant;
  if (grant->findable) findable_[grant->buffer.get()].insert(grant.get());
  Install(*grant, grant->keys);
  return Hold(shard, grant.get(), grant->slot, offset, length, Shard::kHome);
}

Lease* Cache::Share(const Lease& lease, uint64_t offset, uint64_t length) {
  Shard& shard = shards_.Mine();
  const Shards::Reader lock(shards_, shard);
  ++shard.hits;
  return Hold(shard, lease.grant_, lease.slot_, offset, length);
}

void Cache::Discount(const Lease& lease) {
  const Shards::Reader lock(shards_, *lease.shard_);
  --lease.shard_->hits;
}

std::shared_ptr<const Keys> Cache::Drop(Lease& lease) {
  const Shards::Writer lock(shards_);
  Grant& grant = *lease.grant_;
  if (EmptiesHome(lease)) {
    Shard* const other = FindHolder(grant, lease.shard_);
    if (other == nullptr) {
      grant.retiring = true;
      Reindex(grant);
      return grant.keys;
    }
    lease.shard_->holds[grant.slot] &= ~Shard::kHome;
    other->holds[grant.slot] |= Shard::kHome;
  }
  Free(lease);
  return nullptr;
}

std::shared_ptr<Grant> Cache::Retire(Lease& lease) {
  const Shards::Writer lock(shards_);
  Grant& grant = *lease.grant_;
  Free(lease);
  return Remove(grant);
}

void Cache::Restore(Lease& lease) {
  const Shards::Writer lock(shards_);
  lease.grant_->retiring = false;
  Reindex(*lease.grant_);
}

Grants Cache::Keep(const Lease& lease) {
  Grants ended;
  const Shards::Writer lock(shards_);
  Grant& grant = *lease.grant_;
  if (grant.kept || !grant.indexed || !kept_.Admits(grant)) return ended;
  kept_.Add(grant);
  ClearBits(grant, Shard::kHome);
  Reindex(grant);
  const auto take_used = [&](const Grant& other) { return ClearBits(other, Shard::kUsed); };
  while (Grant* const victim = kept_.Victim(grant, take_used)) {
    Unkeep(*victim, ended);
    ++evictions_;
  }
  return ended;
}

Grants Cache::Flush() {
  Grants ended;
  const Shards::Writer lock(shards_);
  evictions_ += kept_.all().size();
  while (!kept_.all().empty()) Unkeep(*kept_.all().front(), ended);
  return ended;
}

Grants Cache::Forget(const Buffer& buffer) {
  Grants ended;
  const Shards::Writer lock(shards_);
  const auto entry = findable_.extract(&buffer);
  if (!entry) return ended;
  for (Grant* const grant : entry.mapped()) {
    grant->findable = false;
    Reindex(*grant);
    Unkeep(*grant, ended);
  }
  return ended;
}

Grants Cache::Revoke(const Connection& connection, std::span<const uint64_t> ids) {
  Grants ended;
  const Shards::Writer lock(shards_);
  if (&connection != connection_.get()) return ended;
  for (const uint64_t id : ids) {
    const auto entry = by_id_.extract(id);
    if (!entry) {
      revoked_early_.insert(id);
      continue;
    }
    Grant& grant = *entry.mapped();
    grant.revoked = true;
    Reindex(grant);
    Unkeep(grant, ended);
  }
  return ended;
}

Grants Cache::Attach(std::shared_ptr<Connection> next) {
  Grants ended;
  std::vector<std::shared_ptr<const Keys>> local;  // Their destruction calls the driver.
  const Shards::Writer lock(shards_);
  const bool revoked = connection_ != nullptr && connection_->revoked();
  next.swap(connection_);
  generation_ = 0;
  by_id_.clear();
  revoked_early_.clear();
  for (const auto& slot : slots_) {
    if (slot == nullptr) continue;
    Grant& grant = *slot;
    grant.revoked |= revoked;
    Reindex(grant);
    if (grant.keys->owner != nullptr) {
      auto disowned = std::make_shared<Keys>(*grant.keys);
      disowned->owner = nullptr;
      local.push_back(std::exchange(grant.keys, std::move(disowned)));
    }
    if (connection_ == nullptr || revoked || FindHolder(grant, nullptr) == nullptr) {
      Unkeep(grant, ended);
    }
  }
  return ended;
}

void Cache::CatchUp(const Connection& connection, uint64_t generation) {
  const Shards::Writer lock(shards_);
  if (&connection == connection_.get()) generation_ = generation;
}

bool Cache::Behind() {
  const Shards::Reader lock(shards_, shards_.Mine());
  return connection_ != nullptr && connection_->generation() != generation_;
}

Grants Cache::Stale() {
  Grants stale;
  const Shards::Writer lock(shards_);
  std::copy_if(slots_.begin(), slots_.end(), std::back_inserter(stale), [&](const auto& grant) {
    return grant != nullptr && !grant->revoked && !grant->retiring && !Attached(*grant->keys);
  });
  return stale;
}

bool Cache::Renew(Grant& grant, std::shared_ptr<const Keys> keys) {
  const Shards::Writer lock(shards_);
  if (grant.retiring) return false;
  Install(grant, std::move(keys));
  return true;
}

std::vector<uint64_t> Cache::LiveIds() {
  std::vector<uint64_t> ids;
  const Shards::Writer lock(shards_);
  ids.reserve(by_id_.size());
  for (const auto& entry : by_id_) ids.push_back(entry.first);
  return ids;
}

Cache::Validity Cache::Inspect(const Lease& lease, Lease::Reference* reference,
                               std::shared_ptr<const Keys>* keys) {
  const Shards::Reader lock(shards_, shards_.Mine());
  const Grant& grant = *lease.grant_;
  if (keys != nullptr) *keys = grant.keys;
  if (grant.revoked) return Validity::kRevoked;
  if (!Attached(*grant.keys)) return Validity::kStale;
  if (!connection_->alive()) return connection_->revoked() ? Validity::kRevoked : Validity::kStale;
  if (reference != nullptr) *reference = {grant.keys->id, lease.offset_, grant.keys->connection};
  if (connection_->generation() != generation_) return Validity::kUnknown;
  return Validity::kLive;
}

std::shared_ptr<Connection> Cache::connection() {
  const Shards::Reader lock(shards_, shards_.Mine());
  return connection_;
}

rdmareg_statistics Cache::statistics() {
  const Shards::Writer lock(shards_);
  rdmareg_statistics statistics{.evictions = evictions_,
                                .registrations = slots_.size() - free_slots_.size(),
                                .kept_count = kept_.all().size(),
                                .kept_bytes = kept_.bytes()};
  for (const auto& shard : shards_.all()) statistics.hits += shard->hits;
  return statistics;
}

bool Cache::Attached(const Keys& keys) const {
  return connection_ != nullptr && keys.connection == connection_->serial();
}

void Cache::Install(Grant& grant, std::shared_ptr<const Keys> keys) {
  grant.keys = std::move(keys);
  if (const uint64_t id = grant.keys->id; id != 0 && Attached(*grant.keys)) {
    grant.revoked = revoked_early_.erase(id) > 0;
    if (!grant.revoked) by_id_[id] = &grant;
  }
  Reindex(grant);
}

void Cache::Reindex(Grant& grant) {
  const bool belongs = grant.findable && !grant.revoked && !grant.retiring && Attached(*grant.keys);
  if (std::exchange(grant.indexed, false)) index_.Erase(grant);
  if (belongs) index_.Insert(grant);
  grant.indexed = belongs;
}

bool Cache::ClearBits(const Grant& grant, uint32_t bits) {
  uint32_t found = 0;
  for (const auto& shard : shards_.all()) {
    if (grant.slot >= shard->holds.size()) continue;
    found |= shard->holds[grant.slot] & bits;
    shard->holds[grant.slot] &= ~bits;
  }
  return found != 0;
}

Shard* Cache::FindHolder(const Grant& grant, const Shard* except) const {
  for (const auto& shard : shards_.all()) {
    if (shard.get() != except && grant.slot < shard->holds.size() &&
        (shard->holds[grant.slot] & Shard::kCount) > 0) {
      return shard.get();
    }
  }
  return nullptr;
}

void Cache::Unkeep(Grant& grant, Grants& ended) {
  if (!grant.kept) return;
  kept_.Remove(grant);
  if (Shard* const holder = FindHolder(grant, nullptr)) {
    holder->holds[grant.slot] |= Shard::kHome;
    Reindex(grant);
  } else {
    ended.push_back(Remove(grant));
  }
}

std::shared_ptr<Grant> Cache::Remove(Grant& grant) {
  grant.retiring = true;
  Reindex(grant);
  if (Attached(*grant.keys)) by_id_.erase(grant.keys->id);
  if (grant.findable) {
    const auto siblings = findable_.find(grant.buffer.get());
    siblings->second.erase(&grant);
    if (siblings->second.empty()) findable_.erase(siblings);
  }
  ClearBits(grant, Shard::kHome | Shard::kUsed);
  free_slots_.push_back(grant.slot);
  return std::move(slots_[grant.slot]);
}

}  // namespace rdmareg::client
