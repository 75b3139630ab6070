#include "daemon/device/soft/key_table.h"

namespace rdmareg {
namespace {

// No key is 0, and none is next to another.
uint32_t KeyOf(uint32_t slot) { return (slot + 1) << 8; }
uint32_t SlotOf(uint32_t key) { return (key >> 8) - 1; }

}  // namespace

void KeyTable::Pin::Reset() {
  KeyTable* const table = std::exchange(table_, nullptr);
  if (table == nullptr) return;
  const absl::MutexLock lock(&table->mu_);
  --table->slots_[SlotOf(key_)].pins;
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
  if ((pin.table_ != this || pin.key_ != range.lkey) && !Hold(range.lkey, pin)) return refusal;
  const Window& window = pin.window_;
  const uint64_t offset = range.address - window.iova;  // Huge for an address below the region.
  if (window.domain != domain || (window.access & needed) != needed || offset > window.length ||
      range.length > window.length - offset) {
    return refusal;
  }
  if (window.data == nullptr) return WorkStatus::kUnmappable;
  pin.bytes_ = {window.data + offset, range.length};
  return WorkStatus::kOk;
}

bool KeyTable::Hold(uint32_t key, Pin& pin) {
  pin.Reset();
  const absl::MutexLock lock(&mu_);
  if (!IsLive(key)) return false;
  Slot& slot = slots_[SlotOf(key)];
  ++slot.pins;
  pin.table_ = this;
  pin.key_ = key;
  pin.window_ = slot.region.window;
  return true;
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
  return slot < slots_.size() && KeyOf(slot) == key && slots_[slot].region.window.domain != nullptr;
}

}  // namespace rdmareg
