#include "client/memory/incoming_ranges.h"

#include <algorithm>

namespace rdmareg::client {

void IncomingRanges::Add(const void* operation, uintptr_t start, uint64_t length, State state) {
  const MutexLock lock(mutex_);
  entries_.push_back({operation, start, start + length, state});
}

void IncomingRanges::Remove(const void* operation) {
  const MutexLock lock(mutex_);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.operation == operation; });
}

bool IncomingRanges::Overlap(uintptr_t start, uintptr_t end) {
  const MutexLock lock(mutex_);
  return std::any_of(entries_.begin(), entries_.end(),
                     [&](const Entry& entry) { return entry.start < end && start < entry.end; });
}

Result<std::vector<Range>> IncomingRanges::Exclude(uintptr_t base, std::span<const Range> ranges,
                                                   bool sync) {
  const MutexLock lock(mutex_);
  std::ranges::sort(entries_, {}, &Entry::start);
  uint64_t longest = 0;
  for (const Entry& entry : entries_) longest = std::max(longest, entry.end - entry.start);

  std::vector<Range> rest;
  for (const Range& range : ranges) {
    uintptr_t next = base + range.offset;
    const uintptr_t end = next + range.length;
    auto entry =
        std::ranges::lower_bound(entries_, next - std::min(next, longest), {}, &Entry::start);
    for (; entry != entries_.end() && entry->start < end; ++entry) {
      if (entry->end <= base + range.offset || (!sync && entry->state == State::kReceivePosted))
        continue;
      if (!sync && entry->state == State::kReading) {
        return Fail(Reason::kInvalid,
                    "a read is still filling these staged bytes; wait for it, or post this "
                    "operation with a fence on the same endpoint");
      }
      if (next < entry->start) rest.push_back({next - base, entry->start - next});
      next = std::max(next, entry->end);
    }
    if (next < end) rest.push_back({next - base, end - next});
  }
  return rest;
}

}  // namespace rdmareg::client
