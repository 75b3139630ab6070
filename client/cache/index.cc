#include "client/cache/index.h"

#include <utility>

namespace rdmareg::client {

void GrantTable::Insert(uint32_t hash, Grant* grant) {
  // A probe past the first entry is a mispredicted branch, which costs as much as the rest of a
  // hit.
  constexpr size_t kEntriesPerGrant = 4;
  if (kEntriesPerGrant * (count_ + 1) > entries_.size()) {
    const auto old =
        std::exchange(entries_, std::vector<Entry>(std::max<size_t>(64, 2 * entries_.size())));
    mask_ = static_cast<uint32_t>(entries_.size() - 1);
    for (const Entry& entry : old) {
      if (entry.grant != nullptr) Place(entry);
    }
  }
  Place({grant, hash});
  ++count_;
}

void GrantTable::Place(Entry entry) {
  uint32_t i = entry.hash & mask_;
  while (entries_[i].grant != nullptr) i = (i + 1) & mask_;
  entries_[i] = entry;
}

void GrantTable::Erase(uint32_t hash, const Grant* grant) {
  uint32_t hole = hash & mask_;
  while (entries_[hole].grant != grant || entries_[hole].hash != hash) hole = (hole + 1) & mask_;
  // Each later entry of the run moves up if the hole lies between its own place and where it is.
  for (uint32_t i = (hole + 1) & mask_; entries_[i].grant != nullptr; i = (i + 1) & mask_) {
    if (((i - entries_[i].hash) & mask_) >= ((i - hole) & mask_)) {
      entries_[std::exchange(hole, i)] = entries_[i];
    }
  }
  entries_[hole] = {};
  --count_;
}

template <typename Visit>
void Index::ForEachCell(const Grant& grant, Visit visit) {
  const int grid = GridOf(grant.length);
  const uint64_t first = grant.start;
  const uint64_t last = first + (grant.length - 1);
  visit(CellHash(first, grid));
  if (last >> grid != first >> grid) visit(CellHash(last, grid));
}

void Index::Insert(Grant& grant) {
  if (grant.exact) by_bounds_.Insert(Hash(grant.start, grant.length), &grant);
  if (!grant.whole) return;
  ForEachCell(grant, [&](uint32_t hash) { by_cell_.Insert(hash, &grant); });
  const int grid = GridOf(grant.length);
  ++grants_in_grid_[grid];
  grids_ |= uint64_t{1} << grid;
}

void Index::Erase(const Grant& grant) {
  if (grant.exact) by_bounds_.Erase(Hash(grant.start, grant.length), &grant);
  if (!grant.whole) return;
  ForEachCell(grant, [&](uint32_t hash) { by_cell_.Erase(hash, &grant); });
  const int grid = GridOf(grant.length);
  if (--grants_in_grid_[grid] == 0) grids_ &= ~(uint64_t{1} << grid);
}

bool Grant::IsOn(std::span<const char* const> devices) const {
  return std::equal(devices.begin(), devices.end(), keys->placements.begin(),
                    keys->placements.end(), [](const char* name, const Placement& placement) {
                      return name != nullptr && std::string_view(name) == placement.device;
                    });
}

}  // namespace rdmareg::client
