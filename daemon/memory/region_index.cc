#include "daemon/memory/region_index.h"

#include <algorithm>
#include <bit>

namespace rdmareg {

RegionIndex::Key RegionIndex::KeyOf(const RegionSpec& spec) {
  return {spec.group, static_cast<int>(std::bit_width(spec.length - 1)), spec.offset, spec.length};
}

void RegionIndex::Remove(const Region& region) {
  const auto entry = regions_.find(KeyOf(region.spec()));
  if (entry != regions_.end() && entry->second == region.id()) regions_.erase(entry);
}

RegionId RegionIndex::FindEqual(const RegionSpec& spec) const {
  const auto entry = regions_.find(KeyOf(spec));
  return entry == regions_.end() ? 0 : entry->second;
}

RegionId RegionIndex::FindContaining(const RegionSpec& spec) const {
  const uint64_t end = spec.offset + spec.length;
  for (int scale = KeyOf(spec).scale;; ++scale) {
    const auto smallest = regions_.lower_bound(Key{spec.group, scale});
    if (smallest == regions_.end() || smallest->first.group != spec.group) return 0;
    scale = smallest->first.scale;

    const uint64_t earliest = end - std::min(end, uint64_t{1} << scale);
    const Key beyond{spec.group, scale, spec.offset + 1};
    for (auto entry = regions_.lower_bound(Key{spec.group, scale, earliest});
         entry != regions_.end() && entry->first < beyond; ++entry) {
      if (entry->first.offset + entry->first.length >= end) return entry->second;
    }
  }
}

}  // namespace rdmareg
