#include "client/cache/index.h"

#include <new>
#include <span>
#include <utility>

namespace rdmareg::client {
namespace {

SoleSegment SoleSegmentOf(const Registration& registration) {
  const std::vector<Placement>& placements = registration.keys->placements;
  if (placements.size() != 1 || placements[0].segments.size() != 1 ||
      registration.buffer->remappable) {
    return {};
  }
  const rdmareg_segment& segment = placements[0].segments[0];
  return {placements[0].device, segment.address, segment.lkey, segment.rkey};
}

}  // namespace

template <typename Visit>
void Index::ForEachEntry(Registration& registration, Visit visit) {
  const auto under = [&](IndexEntry::Key key) {
    visit(
        IndexEntry{.registration = &registration,
                   .start = registration.start,
                   .length = registration.length,
                   .segment = SoleSegmentOf(registration),
                   .slot = registration.slot,
                   .access = static_cast<uint8_t>(registration.keys->access),
                   .relaxed = registration.options.has(RDMAREG_RELAXED_ORDERING),
                   .writes_if_possible = registration.options.has(RDMAREG_LOCAL_WRITE_IF_POSSIBLE),
                   .names_devices = !registration.options.devices.empty(),
                   .kept = registration.kept,
                   .checked = registration.buffer->lookup == Buffer::Lookup::kChecked,
                   .key = key});
  };
  if (registration.exact) under(IndexEntry::kBounds);
  if (!registration.whole) return;
  under(IndexEntry::kFirstCell);
  const int grid = GridOf(registration.length);
  if ((registration.start + registration.length - 1) >> grid != registration.start >> grid)
    under(IndexEntry::kLastCell);
}

void Index::Insert(Registration& registration) {
  // Each probe past the first is a mispredicted branch, so the table stays under two-fifths full,
  // and under a tenth while that costs little memory.
  constexpr size_t kSmallBytes = 1 << 20;
  const size_t tenths = memory_.size() < kSmallBytes ? 1 : 4;
  if (10 * (count_ + 3) > tenths * mask_) Resize(2 * (mask_ + 1));
  ForEachEntry(registration, [&](const IndexEntry& entry) { Put(entry); });
  const int grid = GridOf(registration.length);
  if (registration.whole && count_in_grid_[grid]++ == 0) grids_ |= uint64_t{1} << grid;
}

void Index::Erase(Registration& registration) {
  ForEachEntry(registration, [&](const IndexEntry& entry) { Take(entry); });
  const int grid = GridOf(registration.length);
  if (registration.whole && --count_in_grid_[grid] == 0) grids_ &= ~(uint64_t{1} << grid);
}

size_t Index::PlaceOf(const IndexEntry& entry) const {
  if (entry.key == IndexEntry::kBounds) return Place(entry.start, entry.length);
  const uint64_t offset = entry.key == IndexEntry::kFirstCell ? 0 : entry.length - 1;
  return PlaceOfCell(entry.start + offset, GridOf(entry.length));
}

void Index::Put(const IndexEntry& entry) {
  size_t i = PlaceOf(entry);
  while (places_[i].registration != nullptr) i = After(i);
  places_[i] = entry;
  ++count_;
}

void Index::Take(const IndexEntry& entry) {
  size_t hole = PlaceOf(entry);
  while (places_[hole].registration != entry.registration || places_[hole].key != entry.key) {
    hole = After(hole);
  }
  // Each later entry of the run moves up if the hole lies between its own place and where it is.
  for (size_t i = After(hole); places_[i].registration != nullptr; i = After(i)) {
    if (((i - PlaceOf(places_[i])) & mask_) >= ((i - hole) & mask_)) {
      places_[std::exchange(hole, i)] = places_[i];
    }
  }
  places_[hole] = {};
  --count_;
}

void Index::Resize(size_t places) {
  Mapping memory = Mapping::Map(-1, 0, places * sizeof(IndexEntry), PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS);
  if (!memory) throw std::bad_alloc();
  // In a large table of small pages, every hit would also walk the page tables.
  madvise(memory.data(), memory.size(), MADV_HUGEPAGE);
  const std::span old(places_, memory_.size() / sizeof(IndexEntry));
  std::swap(memory, memory_);
  places_ = memory_.As<IndexEntry>();
  mask_ = places - 1;
  count_ = 0;
  for (const IndexEntry& entry : old) {
    if (entry.registration != nullptr) Put(entry);
  }
}

}  // namespace rdmareg::client
