#include "client/cache/index.h"

#include <new>
#include <span>
#include <utility>

namespace rdmareg::client {

template <typename Visit>
void Index::ForEachListing(Grant& grant, Visit visit) {
  const auto under = [&](Listing::Key key) {
    visit(Listing{.grant = &grant,
                  .start = grant.start,
                  .length = grant.length,
                  .slot = grant.slot,
                  .access = static_cast<uint8_t>(grant.keys->access),
                  .relaxed = grant.request.has(RDMAREG_RELAXED_ORDERING),
                  .writes_if_possible = grant.request.has(RDMAREG_LOCAL_WRITE_IF_POSSIBLE),
                  .names_devices = !grant.request.devices.empty(),
                  .kept = grant.kept,
                  .checked = grant.buffer->lookup == Buffer::Lookup::kChecked,
                  .key = key});
  };
  if (grant.exact) under(Listing::kBounds);
  if (!grant.whole) return;
  under(Listing::kFirstCell);
  const int grid = GridOf(grant.length);
  if ((grant.start + grant.length - 1) >> grid != grant.start >> grid) under(Listing::kLastCell);
}

void Index::Insert(Grant& grant) {
  // Each probe past the first is a mispredicted branch, so the table stays under two-fifths full,
  // and under a tenth while that costs little memory.
  constexpr size_t kSmallBytes = 512 << 10;
  const size_t tenths = memory_.size() < kSmallBytes ? 1 : 4;
  if (10 * (count_ + 3) > tenths * mask_) Resize(2 * (mask_ + 1));
  ForEachListing(grant, [&](const Listing& listing) { Put(listing); });
  const int grid = GridOf(grant.length);
  if (grant.whole && grants_in_grid_[grid]++ == 0) grids_ |= uint64_t{1} << grid;
}

void Index::Erase(Grant& grant) {
  ForEachListing(grant, [&](const Listing& listing) { Take(listing); });
  const int grid = GridOf(grant.length);
  if (grant.whole && --grants_in_grid_[grid] == 0) grids_ &= ~(uint64_t{1} << grid);
}

size_t Index::PlaceOf(const Listing& listing) const {
  if (listing.key == Listing::kBounds) return Place(listing.start, listing.length);
  const uint64_t offset = listing.key == Listing::kFirstCell ? 0 : listing.length - 1;
  return PlaceOfCell(listing.start + offset, GridOf(listing.length));
}

void Index::Put(const Listing& listing) {
  size_t i = PlaceOf(listing);
  while (places_[i].grant != nullptr) i = After(i);
  places_[i] = listing;
  ++count_;
}

void Index::Take(const Listing& listing) {
  size_t hole = PlaceOf(listing);
  while (places_[hole].grant != listing.grant || places_[hole].key != listing.key) {
    hole = After(hole);
  }
  // Each later entry of the run moves up if the hole lies between its own place and where it is.
  for (size_t i = After(hole); places_[i].grant != nullptr; i = After(i)) {
    if (((i - PlaceOf(places_[i])) & mask_) >= ((i - hole) & mask_)) {
      places_[std::exchange(hole, i)] = places_[i];
    }
  }
  places_[hole] = {};
  --count_;
}

void Index::Resize(size_t places) {
  Mapping memory = Mapping::Map(-1, 0, places * sizeof(Listing), PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS);
  if (!memory) throw std::bad_alloc();
  // In a large table of small pages, every hit would also walk the page tables.
  madvise(memory.data(), memory.size(), MADV_HUGEPAGE);
  const std::span old(places_, memory_.size() / sizeof(Listing));
  std::swap(memory, memory_);
  places_ = memory_.As<Listing>();
  mask_ = places - 1;
  count_ = 0;
  for (const Listing& listing : old) {
    if (listing.grant != nullptr) Put(listing);
  }
}

}  // namespace rdmareg::client
