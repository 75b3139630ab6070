#include "client/memory/staging_overlaps.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <string_view>
#include <vector>

namespace rdmareg::client {
namespace {

using Entry = StagingOverlaps::Entry;

int WidthOf(const Entry& entry) {
  return static_cast<int>(std::bit_width(entry.end - entry.start));
}

// The copy that `holder` has of the bytes which it shares with `neighbour`.
std::string_view SharedBytes(const Entry& holder, const Entry& neighbour) {
  const uintptr_t start = std::max(holder.start, neighbour.start);
  return {reinterpret_cast<const char*>(holder.memory->At(start)),
          std::min(holder.end, neighbour.end) - start};
}

size_t Digest(const Entry& holder, const Entry& neighbour) {
  return std::hash<std::string_view>()(SharedBytes(holder, neighbour));
}

bool Reach(const Entry& entry, std::span<const Range> ranges, const Entry& other) {
  return std::any_of(ranges.begin(), ranges.end(), [&](const Range& range) {
    const uintptr_t start = entry.start + range.offset;
    return std::max(start, other.start) < std::min(start + range.length, other.end);
  });
}

}  // namespace

Entry* StagingOverlaps::Add(uintptr_t start, uint64_t length,
                            std::shared_ptr<StagingMemory>& memory) {
  const std::shared_ptr<StagingMemory> own = memory;  // Freeing it calls the driver.
  Entry added{start, start + length, own};
  std::vector<Entry*> others;
  const MutexLock lock(mutex_);
  for (auto at = entries_.begin(); at != entries_.end();) {
    const int width = at->first.first;
    const uintptr_t lowest = start - std::min(start, UINTPTR_MAX >> (64 - width));
    const auto end = entries_.lower_bound({width, added.end});
    for (at = entries_.lower_bound({width, lowest}); at != end; ++at) {
      if (at->second.end > start) others.push_back(&at->second);
    }
    at = entries_.lower_bound({width + 1, 0});
  }

  const auto equal = std::find_if(others.begin(), others.end(), [&](const Entry* other) {
    return other->memory == own || (other->start <= start && added.end <= other->end &&
                                    SharedBytes(*other, added) == SharedBytes(added, *other));
  });
  if (equal != others.end()) memory = added.memory = (*equal)->memory;

  Entry& entry = entries_.emplace(Key(WidthOf(added), start), added)->second;
  for (Entry* const other : others) {
    if (other->memory == entry.memory) continue;
    entry.overlaps[other] = {Digest(entry, *other)};
    other->overlaps[&entry] = {Digest(*other, entry)};
  }
  return &entry;
}

void StagingOverlaps::Remove(Entry* entry) {
  decltype(entries_)::node_type doomed;
  const MutexLock lock(mutex_);
  for (const auto& [other, overlap] : entry->overlaps) other->overlaps.erase(entry);
  auto at = entries_.lower_bound({WidthOf(*entry), entry->start});
  while (&at->second != entry) ++at;
  doomed = entries_.extract(at);
}

Status StagingOverlaps::CheckCopyOut(const Entry& entry, std::span<const Range> ranges) {
  const MutexLock lock(mutex_);
  for (const auto& [other, overlap] : entry.overlaps) {
    if (overlap.outdated && Reach(entry, ranges, *other) &&
        Digest(entry, *other) == overlap.digest &&
        SharedBytes(entry, *other) != SharedBytes(*other, entry)) {
      return Fail(
          Reason::kMismatch,
          "this staged lease overlaps another that has since been synced from its peer, and "
          "its older bytes would undo that; sync only what a peer wrote, or register "
          "overlapping leases in one batch");
    }
  }
  return {};
}

void StagingOverlaps::RecordCopy(Entry& entry, StagingMemory::Direction direction,
                                 std::span<const Range> ranges) {
  const MutexLock lock(mutex_);
  for (auto& [other, overlap] : entry.overlaps) {
    if (!Reach(entry, ranges, *other)) continue;
    overlap = {Digest(entry, *other)};
    if (direction == StagingMemory::Direction::kOut) other->overlaps[&entry].outdated = true;
  }
}

}  // namespace rdmareg::client
