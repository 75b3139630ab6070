// The staged bytes that reads and receives are bringing in. Until such an operation has been copied
// out, its bytes are only in the staging memory, and a copy in the other direction would lose them.
#ifndef RDMAREG_CLIENT_MEMORY_INCOMING_RANGES_H_
#define RDMAREG_CLIENT_MEMORY_INCOMING_RANGES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "client/memory/buffer.h"
#include "client/support/mutex.h"

namespace rdmareg::client {

// Thread-safe. Addresses are the program's.
class IncomingRanges {
 public:
  enum class State { kReading, kReceivePosted, kArrived };

  // `operation` is only compared.
  void Add(const void* operation, uintptr_t start, uint64_t length, State state);
  void Remove(const void* operation);
  bool Overlap(uintptr_t start, uintptr_t end);

  // Narrows the ranges of a copy into the staging memory, which count from `base`, to those that
  // may be overwritten. A sync leaves every incoming byte alone. An outgoing operation sends what
  // has arrived, may use a receive's bytes before its message comes, and is refused while a read is
  // filling them.
  Result<std::vector<Range>> Exclude(uintptr_t base, std::span<const Range> ranges, bool sync);

 private:
  struct Entry {
    const void* operation;
    uintptr_t start;
    uintptr_t end;
    State state;
  };

  Mutex mutex_;
  std::vector<Entry> entries_ RDMAREG_GUARDED_BY(mutex_);
};

}  // namespace rdmareg::client

#endif  // RDMAREG_CLIENT_MEMORY_INCOMING_RANGES_H_
