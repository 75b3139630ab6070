#include "client/cache/cache.h"

#include <algorithm>
#include <utility>

namespace rdmareg::client {

void Cache::Grow(Shard& shard, uint32_t slot) {
  if (slot >= shard.holds.size()) shard.holds.resize(std::max<size_t>(64, 2 * size_t{slot}));
  if (shard.free_leases != nullptr) return;
  shard.free_leases = &shard.leases.emplace_back();
  shard.free_leases->owner_ = &owner_;
  shard.free_leases->cache_ = this;
  shard.free_leases->shard_ = &shard;
}

Lease* Cache::Add(std::shared_ptr<Registration> registration, uint64_t offset, uint64_t length) {
  Shard& shard = shards_.Mine();
  const Shards::Writer lock(shards_);
  if (free_slots_.empty()) {
    free_slots_.push_back(static_cast<uint32_t>(slots_.size()));
    slots_.emplace_back();
  }
  registration->slot = free_slots_.back();
  free_slots_.pop_back();
  slots_[registration->slot] = registration;
  if (registration->findable) findable_[registration->buffer.get()].insert(registration.get());
  Install(*registration, registration->keys);
  return Hold(shard, registration.get(), registration->slot, offset, length, Shard::kOwner);
}

Lease* Cache::Share(const Lease& lease, uint64_t offset, uint64_t length) {
  Shard& shard = shards_.Mine();
  const Shards::Reader lock(shards_, shard);
  ++shard.hits;
  --misses_;
  return Hold(shard, lease.registration_, lease.slot_, offset, length);
}

void Cache::Discount(const Lease& lease) {
  const Shards::Reader lock(shards_, *lease.shard_);
  --lease.shard_->hits;
}

std::shared_ptr<const Keys> Cache::Drop(Lease& lease) {
  const Shards::Writer lock(shards_);
  Registration& registration = *lease.registration_;
  if (EmptiesOwner(lease)) {
    Shard* const other = FindHolder(registration, lease.shard_);
    if (other == nullptr) {
      registration.retiring = true;
      Reindex(registration);
      return registration.keys;
    }
    lease.shard_->holds[registration.slot] &= ~Shard::kOwner;
    other->holds[registration.slot] |= Shard::kOwner;
  }
  Free(lease);
  return nullptr;
}

std::shared_ptr<Registration> Cache::Retire(Lease& lease) {
  const Shards::Writer lock(shards_);
  Registration& registration = *lease.registration_;
  Free(lease);
  return Remove(registration);
}

void Cache::Restore(Lease& lease) {
  const Shards::Writer lock(shards_);
  lease.registration_->retiring = false;
  Reindex(*lease.registration_);
}

Registrations Cache::Keep(const Lease& lease) {
  Registrations ended;
  const Shards::Writer lock(shards_);
  Registration& registration = *lease.registration_;
  if (registration.kept || !registration.indexed || !kept_.Admits(registration)) return ended;
  kept_.Add(registration);
  ClearBits(registration, Shard::kOwner);
  Reindex(registration);
  const auto take_used = [&](const Registration& other)
                             RDMAREG_UNCHECKED { return ClearBits(other, Shard::kUsed); };
  while (Registration* const victim = kept_.Victim(registration, take_used)) {
    Unkeep(*victim, ended);
    ++evictions_;
  }
  return ended;
}

Registrations Cache::Flush() {
  Registrations ended;
  const Shards::Writer lock(shards_);
  evictions_ += kept_.all().size();
  while (!kept_.all().empty()) Unkeep(*kept_.all().front(), ended);
  return ended;
}

Registrations Cache::Forget(const Buffer& buffer) {
  Registrations ended;
  const Shards::Writer lock(shards_);
  const auto entry = findable_.extract(&buffer);
  if (!entry) return ended;
  for (Registration* const registration : entry.mapped()) {
    registration->findable = false;
    Reindex(*registration);
    Unkeep(*registration, ended);
  }
  return ended;
}

Registrations Cache::Revoke(const Connection& connection, std::span<const Event> events) {
  Registrations ended;
  const Shards::Writer lock(shards_);
  if (&connection != connection_.get()) return ended;
  for (const Event& event : events) {
    if (!event.ends_keys()) continue;
    const auto entry = by_id_.find(event.id);
    if (entry == by_id_.end()) {
      revoked_early_.emplace(event.id, event);
      continue;
    }
    Registration& registration = *entry->second;
    Apply(event, registration);
    Reindex(registration);
    if (registration.revoked) Unkeep(registration, ended);
  }
  return ended;
}

void Cache::Apply(const Event& event, Registration& registration) {
  const char* const device = event.device.empty() ? nullptr : InternDevice(event.device);
  if (event.kind == RDMAREG_EVENT_PLACEMENT_LOST) {
    auto rest = std::make_shared<Keys>(*registration.keys);
    if (std::erase_if(rest->placements, [&](const Placement& at) { return at.device == device; }) >
        0) {
      rest->lost.push_back(device);
    }
    if (!rest->placements.empty()) {
      registration.keys = std::move(rest);
      return;
    }
  }
  by_id_.erase(event.id);
  registration.revoked = true;
  registration.lost_device = device;
}

Registrations Cache::Attach(std::shared_ptr<Connection> next) {
  Registrations ended;
  std::vector<std::shared_ptr<const Keys>> local;  // Their destruction calls the driver.
  const Shards::Writer lock(shards_);
  const bool revoked = connection_ != nullptr && connection_->revoked();
  next.swap(connection_);
  generation_ = 0;
  by_id_.clear();
  revoked_early_.clear();
  for (const auto& slot : slots_) {
    if (slot == nullptr) continue;
    Registration& registration = *slot;
    registration.revoked |= revoked;
    Reindex(registration);
    if (registration.keys->owner != nullptr) {
      auto disowned = std::make_shared<Keys>(*registration.keys);
      disowned->owner = nullptr;
      local.push_back(std::exchange(registration.keys, std::move(disowned)));
    }
    if (connection_ == nullptr || revoked || FindHolder(registration, nullptr) == nullptr) {
      Unkeep(registration, ended);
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

Registrations Cache::Stale() {
  Registrations stale;
  const Shards::Writer lock(shards_);
  for (const auto& slot : slots_) {
    if (slot != nullptr && !slot->revoked && !slot->retiring && !Attached(*slot->keys))
      stale.push_back(slot);
  }
  return stale;
}

bool Cache::Renew(Registration& registration, std::shared_ptr<const Keys> keys) {
  const Shards::Writer lock(shards_);
  if (registration.retiring) return false;
  Install(registration, std::move(keys));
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
  const Registration& registration = *lease.registration_;
  if (keys != nullptr) *keys = registration.keys;
  if (registration.revoked) return Validity::kRevoked;
  if (!Attached(*registration.keys)) return Validity::kStale;
  if (!connection_->alive()) return connection_->revoked() ? Validity::kRevoked : Validity::kStale;
  if (reference != nullptr)
    *reference = {registration.keys->id, lease.offset_, registration.keys->connection};
  return connection_->generation() == generation_ ? Validity::kLive : Validity::kUnknown;
}

const char* Cache::LostDevice(const Lease& lease) {
  const Shards::Reader lock(shards_, shards_.Mine());
  return lease.registration_->lost_device;
}

std::shared_ptr<Connection> Cache::connection() {
  const Shards::Reader lock(shards_, shards_.Mine());
  return connection_;
}

rdmareg_statistics Cache::statistics() {
  const Shards::Writer lock(shards_);
  rdmareg_statistics statistics{.misses = misses_,
                                .evictions = evictions_,
                                .registrations = slots_.size() - free_slots_.size(),
                                .kept_count = kept_.all().size(),
                                .kept_bytes = kept_.bytes()};
  for (const auto& shard : shards_.all()) statistics.hits += shard->hits;
  return statistics;
}

bool Cache::Attached(const Keys& keys) const {
  return connection_ != nullptr && keys.connection == connection_->serial();
}

void Cache::Install(Registration& registration, std::shared_ptr<const Keys> keys) {
  registration.keys = std::move(keys);
  if (const uint64_t id = registration.keys->id; id != 0 && Attached(*registration.keys)) {
    registration.revoked = false;
    by_id_[id] = &registration;
    while (const auto early = revoked_early_.extract(id)) Apply(early.mapped(), registration);
  }
  Reindex(registration);
}

void Cache::Reindex(Registration& registration) {
  const bool belongs = registration.findable && !registration.revoked && !registration.retiring &&
                       Attached(*registration.keys);
  if (std::exchange(registration.indexed, false)) {
    index_.Erase(registration);
    ++edition_;
  }
  if (belongs) index_.Insert(registration);
  registration.indexed = belongs;
}

bool Cache::ClearBits(const Registration& registration, uint32_t bits) {
  uint32_t found = 0;
  for (const auto& shard : shards_.all()) {
    if (registration.slot >= shard->holds.size()) continue;
    found |= shard->holds[registration.slot] & bits;
    shard->holds[registration.slot] &= ~bits;
  }
  return found != 0;
}

Shard* Cache::FindHolder(const Registration& registration, const Shard* except) const {
  for (const auto& shard : shards_.all()) {
    if (shard.get() != except && registration.slot < shard->holds.size() &&
        (shard->holds[registration.slot] & Shard::kCount) > 0) {
      return shard.get();
    }
  }
  return nullptr;
}

void Cache::Unkeep(Registration& registration, Registrations& ended) {
  if (!registration.kept) return;
  kept_.Remove(registration);
  if (Shard* const holder = FindHolder(registration, nullptr)) {
    holder->holds[registration.slot] |= Shard::kOwner;
    Reindex(registration);
  } else {
    ended.push_back(Remove(registration));
  }
}

std::shared_ptr<Registration> Cache::Remove(Registration& registration) {
  registration.retiring = true;
  Reindex(registration);
  if (Attached(*registration.keys)) by_id_.erase(registration.keys->id);
  if (registration.findable) {
    const auto siblings = findable_.find(registration.buffer.get());
    siblings->second.erase(&registration);
    if (siblings->second.empty()) findable_.erase(siblings);
  }
  ClearBits(registration, Shard::kOwner | Shard::kUsed);
  free_slots_.push_back(registration.slot);
  return std::move(slots_[registration.slot]);
}

}  // namespace rdmareg::client
