// The C ABI: what a lease can tell, and syncing its memory.
#include <algorithm>
#include <cinttypes>
#include <memory>
#include <span>
#include <vector>

#include "client/abi/handles.h"
#include "client/gpu/stream.h"
#include "rdmareg/gpu.h"

namespace rdmareg::client {
namespace {

Status Sync(const Lease& lease, uint32_t direction, std::span<const Range> ranges,
            const rdmareg_sync_options& how) {
  if (direction != RDMAREG_SYNC_TO_PEER && direction != RDMAREG_SYNC_FROM_PEER) {
    return Fail(Reason::kInvalid, "%u is no direction to sync in", direction);
  }
  std::vector<Range> in_buffer;
  in_buffer.reserve(ranges.size());
  for (const auto& [offset, length] : ranges) {
    if (offset > lease.length() || length > lease.length() - offset) {
      return Fail(Reason::kRange,
                  "%" PRIu64 " bytes at offset %" PRIu64 " are not within a lease of %" PRIu64,
                  length, offset, lease.length());
    }
    if (length == 0) continue;
    RDMAREG_TRY(lease.CheckMapped(offset, length));
    const uint64_t start = lease.buffer_offset() + offset;
    if (!in_buffer.empty() && in_buffer.back().offset + in_buffer.back().length == start) {
      in_buffer.back().length += length;
    } else {
      in_buffer.push_back({start, length});
    }
  }
  // What a peer wrote before the keys died is still worth having.
  if (direction == RDMAREG_SYNC_TO_PEER) RDMAREG_TRY(lease.Resolve().status());
  Buffer& buffer = *lease.buffer();
  // The bytes of a receive that has ended without filling them are the program's again.
  if (StagingBuffer* const staged = StagingBuffer::Of(buffer);
      staged != nullptr && staged->Awaits(in_buffer)) {
    static_cast<rdmareg_client&>(lease.owner()).transfers.Collect();
  }
  const Deadline deadline = gpu::DeadlineIn(how.timeout_ms);
  RDMAREG_TRY((gpu::PendingWork{how.stream, how.event}.Await(buffer.context, deadline)));
  return direction == RDMAREG_SYNC_TO_PEER ? buffer.SyncToPeer(in_buffer, deadline)
                                           : buffer.SyncFromPeer(in_buffer, deadline);
}

[[gnu::noinline]] rdmareg_reason FindSegment(const rdmareg_lease* lease, const char* device,
                                             rdmareg_segment* segment) {
  return With(lease, [&](const Lease& self) -> Status {
    RDMAREG_TRY(NotNull(segment, "segment"));
    RDMAREG_ASSIGN(const auto all, self.Segments(device));
    if (all.size() != 1) {
      return Fail(Reason::kMismatch,
                  "the NIC limits a region's size, so the lease has %zu segments; ask for them all",
                  all.size());
    }
    *segment = all.front();
    return {};
  });
}

}  // namespace

extern "C" {

rdmareg_reason rdmareg_lease_check(const rdmareg_lease* lease) {
  return With(lease, [](const Lease& self) { return self.Check(); });
}

rdmareg_reason rdmareg_lease_invalidate(rdmareg_lease* lease) {
  return With(lease, [](const Lease& self) { return self.buffer()->Invalidate(), Status(); });
}

rdmareg_reason rdmareg_lease_get_info(const rdmareg_lease* lease, rdmareg_lease_info* info) {
  return With(lease, [&](const Lease& self) {
    const std::shared_ptr<const Keys> keys = self.keys();
    const rdmareg_lease_info ours{.length = self.length(),
                                  .pointer = self.pointer(),
                                  .epoch = keys->epoch,
                                  .id = keys->id,
                                  .why = self.buffer()->why.c_str(),
                                  .path = static_cast<uint32_t>(self.path()),
                                  .access = keys->access,
                                  .exact = self.exact(),
                                  .device_count = static_cast<uint32_t>(keys->placements.size())};
    return WriteSized(ours, info);
  });
}

rdmareg_reason rdmareg_lease_device(const rdmareg_lease* lease, size_t index, const char** name,
                                    uint64_t* region) {
  return With(lease, [&](const Lease& self) -> Status {
    const std::shared_ptr<const Keys> keys = self.keys();
    if (index >= keys->placements.size()) {
      return Fail(Reason::kRange, "the lease has %zu devices, so none is number %zu",
                  keys->placements.size(), index);
    }
    if (name != nullptr) *name = keys->placements[index].device;
    if (region != nullptr) *region = keys->placements[index].region;
    return {};
  });
}

rdmareg_reason rdmareg_lease_segments(const rdmareg_lease* lease, const char* device,
                                      rdmareg_segment* segments, size_t capacity, size_t* count) {
  return With(lease, [&](const Lease& self) -> Status {
    RDMAREG_TRY(NotNull(count, "count"));
    if (capacity > 0) RDMAREG_TRY(NotNull(segments, "segments"));
    RDMAREG_ASSIGN(const auto all, self.Segments(device));
    *count = all.size();
    std::copy_n(all.begin(), std::min(capacity, all.size()), segments);
    return {};
  });
}

rdmareg_reason rdmareg_lease_segment(const rdmareg_lease* lease, const char* device,
                                     rdmareg_segment* segment) {
  const Lease* const self = Usable(lease);
  return self != nullptr && segment != nullptr &&
                 Client::Of(*self).cache().TrySegment(*self, device, *segment)
             ? RDMAREG_OK
             : FindSegment(lease, device, segment);
}

rdmareg_reason rdmareg_sync(const rdmareg_lease* lease, uint32_t direction,
                            const rdmareg_sync_options* options) {
  return With(lease, [&](const Lease& self) -> Status {
    RDMAREG_ASSIGN(const rdmareg_sync_options how, ReadSized(options));
    if (how.offset >= self.length()) {
      return Fail(Reason::kRange,
                  "the offset %" PRIu64 " is not within a lease of %" PRIu64 " bytes", how.offset,
                  self.length());
    }
    const Range range{how.offset, how.length != 0 ? how.length : self.length() - how.offset};
    return Sync(self, direction, {&range, 1}, how);
  });
}

rdmareg_reason rdmareg_sync_ranges(const rdmareg_lease* lease, uint32_t direction,
                                   const rdmareg_range* ranges, size_t count,
                                   const rdmareg_sync_options* options) {
  return With(lease, [&](const Lease& self) -> Status {
    RDMAREG_ASSIGN(const rdmareg_sync_options how, ReadSized(options));
    if (how.offset != 0 || how.length != 0) {
      return Fail(Reason::kInvalid, "give either ranges, or an offset and a length");
    }
    if (count > 0) RDMAREG_TRY(NotNull(ranges, "ranges"));
    return Sync(self, direction, {ranges, count}, how);
  });
}

rdmareg_reason rdmareg_hold_memory(const rdmareg_lease* lease, rdmareg_memory_hold** hold,
                                   int* writable) {
  return With(lease, [&](const Lease& self) -> Status {
    RDMAREG_TRY(NotNull(hold, "hold"));
    const SharedMemory* const memory = self.buffer()->memory();
    if (memory == nullptr) {
      return Fail(Reason::kUnsupported,
                  "the library has not mapped this lease's memory; use the object or descriptor "
                  "that was registered");
    }
    if (writable != nullptr) *writable = memory->writable() && !self.buffer()->read_only;
    *hold = new rdmareg_memory_hold{.buffer = self.buffer()};
    return {};
  });
}

void rdmareg_memory_hold_free(rdmareg_memory_hold* hold) {
  if (hold != nullptr && !hold->stamp.forked()) delete hold;
}

}  // extern "C"
}  // namespace rdmareg::client
