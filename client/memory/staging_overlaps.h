// Staged leases that peers can write, and that overlap in the program's memory, as tied weights do.
//
// With a staging copy each, syncing one would put its old bytes over what a peer wrote through the
// other. So they share one wherever that is sure to lose nothing: when they are registered in one
// batch, or when the later lies within the earlier and their copies are equal. The rest have
// separate copies, and a sync that could only undo the other's is refused.
#ifndef RDMAREG_CLIENT_MEMORY_STAGING_OVERLAPS_H_
#define RDMAREG_CLIENT_MEMORY_STAGING_OVERLAPS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "client/memory/staging_memory.h"
#include "client/support/mutex.h"

namespace rdmareg::client {

// One for each client. Thread-safe.
class StagingOverlaps {
 public:
  // What one lease knows of its overlap with another that has a separate copy.
  struct Overlap {
    size_t digest;          // Of its own copy there, as of its last sync.
    bool outdated = false;  // The other has been synced from its peer since.
  };

  struct Entry {
    uintptr_t start;
    uintptr_t end;
    std::shared_ptr<StagingMemory> memory;
    std::map<Entry*, Overlap> overlaps;
  };

  // Adds a lease whose copy in `memory` has just been filled. It may replace `memory` with an
  // earlier lease's. The entry lasts until Remove.
  Entry* Add(uintptr_t start, uint64_t length, std::shared_ptr<StagingMemory>& memory);
  void Remove(Entry* entry);

  // Fails if copying these ranges out would undo another lease's sync.
  Status CheckCopyOut(const Entry& entry, std::span<const Range> ranges);
  void RecordCopy(Entry& entry, StagingMemory::Direction direction, std::span<const Range> ranges);

 private:
  // The bit width of the length bounds how far before an address an entry that holds it can start.
  using Key = std::pair<int, uintptr_t>;

  Mutex mutex_;
  std::multimap<Key, Entry> entries_ RDMAREG_GUARDED_BY(mutex_);
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_MEMORY_STAGING_OVERLAPS_H_
