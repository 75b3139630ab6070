#include "daemon/device/soft/key_table.h"

namespace rdmareg {
namespace {

// No key is 0, and none is next to another.
uint32_t KeyOf(uint32_t slot) { return (slot + 1) << 8; }
uint32_t SlotOf(uint32_t key) { return (key >> 8) - 1; }

}  // namespace

KeyTable::Pin::~Pin() {
  if (table_ == nullptr) return;
  const absl::MutexLock lock(&table_->mu_);
  --table_->slots_[slot_].pins;
}

std::optional<uint32_t> KeyTable::Add(const Region& region) {
  const absl::MutexLock lock(&mu_);
  if (free_.empty()) {
    if (slots_.size() == capacity_) return std::nullopt;
    free_.push_back(slots_.size());
    slots_.emplace_back();
  }
  const uint32_t slot = free_.back();
  free_.pop_back();
  slots_[slot].region = region;
  return KeyOf(slot);
}

void KeyTable::Remove(uint32_t key) {
  Region doomed;  // It may hold the last reference to a dma-buf, so it outlives the lock.
  const absl::MutexLock lock(&mu_);
  std::swap(doomed, slots_[SlotOf(key)].region);
  // The slots may move during the wait.
  const auto idle = [&]() ABSL_SHARED_LOCKS_REQUIRED(mu_) { return slots_[SlotOf(key)].pins == 0; };
  mu_.Await(absl::Condition(&idle));
  free_.push_back(SlotOf(key));
}

WorkStatus KeyTable::Resolve(const Domain* domain, const Sge& range, Access needed,
                             WorkStatus refusal, Pin& pin) {
  const absl::MutexLock lock(&mu_);
  if (!IsLive(range.lkey)) return refusal;
  Slot& slot = slots_[SlotOf(range.lkey)];
  const Region& region = slot.region;
  const uint64_t offset = range.address - region.iova;  // Huge for an address below the region.
  if (region.domain != domain || (region.access & needed) != needed || offset > region.length ||
      range.length > region.length - offset) {
    return refusal;
  }
  if (region.data == nullptr) return WorkStatus::kUnmappable;
  ++slot.pins;
  pin.table_ = this;
  pin.slot_ = SlotOf(range.lkey);
  pin.bytes_ = {region.data + offset, range.length};
  return WorkStatus::kOk;
}

size_t KeyTable::size() const {
  const absl::MutexLock lock(&mu_);
  return slots_.size() - free_.size();
}

bool KeyTable::Contains(uint32_t key) const {
  const absl::MutexLock lock(&mu_);
  return IsLive(key);
}

bool KeyTable::IsLive(uint32_t key) const {
  const uint32_t slot = SlotOf(key);
  return slot < slots_.size() && KeyOf(slot) == key && slots_[slot].region.domain != nullptr;
}

}  // namespace rdmareg
