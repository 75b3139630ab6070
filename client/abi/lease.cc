// The C ABI: what a lease can tell.
#include "client/cache/lease.h"

#include <algorithm>
#include <memory>

#include "client/abi/guard.h"
#include "client/abi/memory_hold.h"

namespace rdmareg::client {

extern "C" {

rdmareg_reason rdmareg_lease_check(const rdmareg_lease* lease) {
  return With(lease, [](const Lease& self) { return self.Check(); });
}

rdmareg_reason rdmareg_lease_invalidate(rdmareg_lease* lease) {
  return With(lease, [](const Lease& self) { return self.buffer()->OnRelease(), Status(); });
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
