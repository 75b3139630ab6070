#ifndef RDMAREG_DAEMON_MEMORY_REGION_INDEX_H_
#define RDMAREG_DAEMON_MEMORY_REGION_INDEX_H_

#include <cstdint>

#include "absl/container/btree_map.h"
#include "daemon/memory/region.h"

namespace rdmareg {

// Finds a region by its bounds, or by a range within them. Not thread-safe.
class RegionIndex {
 public:
  // No region of equal bounds may be in the index.
  void Add(const Region& region) { regions_.emplace(KeyOf(region.spec()), region.id()); }
  // Harmless for a region that is not in the index.
  void Remove(const Region& region);

  // Both return 0 if there is none.
  RegionId FindEqual(const RegionSpec& spec) const;
  RegionId FindContaining(const RegionSpec& spec) const;

 private:
  // Regions overlap freely, so order by offset alone would not bound a search. Among regions of
  // length at most 2^scale, only those that start that close to a range's end can contain it.
  struct Key {
    RegionClass group;
    int scale = 0;
    uint64_t offset = 0;
    uint64_t length = 0;

    auto operator<=>(const Key&) const = default;
  };
  static Key KeyOf(const RegionSpec& spec);

  absl::btree_map<Key, RegionId> regions_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_REGION_INDEX_H_
