#ifndef RDMAREG_DAEMON_MEMORY_REGION_H_
#define RDMAREG_DAEMON_MEMORY_REGION_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "daemon/device/device.h"
#include "daemon/memory/buffers.h"
#include "daemon/memory/source.h"
#include "daemon/tenant/quota.h"

namespace rdmareg {

using RegionId = uint64_t;

// A run of bytes under one pair of keys.
struct Segment {
  uint64_t address = 0;
  uint64_t length = 0;
  uint32_t lkey = 0;
  uint32_t rkey = 0;
};

// What must be equal for two leases to share a region.
struct RegionClass {
  const Domain* domain = nullptr;  // Stands for the tenant, or direct client, and the device.
  BufferId buffer;
  Access access = 0;
  bool relaxed = false;

  auto operator<=>(const RegionClass&) const = default;
};

struct RegionSpec {
  RegionClass group;
  uint64_t offset = 0;  // In the buffer.
  uint64_t length = 0;
};

// A range of a buffer on one NIC: one registration, or several where the NIC limits their size.
//
// One thread at a time calls Register, then Deregister; both may block without limit. The const
// methods are safe from any thread, SegmentAt only once Register has succeeded.
class Region {
 public:
  Region(const RegionSpec& spec, BufferKind kind, std::shared_ptr<Domain> domain);

  // After a failure, Deregister undoes the segments that were made. `keys` is the quota on the
  // device.
  absl::Status Register(const Source& source, Buffers& buffers, Quota& keys);
  // After a failure the region stays mapped and charged, and the call can be repeated.
  absl::Status Deregister();

  RegionId id() const { return id_; }
  const RegionSpec& spec() const { return spec_; }
  BufferKind kind() const { return kind_; }
  const std::string& device_name() const { return device_name_; }
  bool IsOn(const Device& device) const { return &device == device_; }
  absl::Time since() const { return since_; }
  uint64_t segment_count() const;

  // From the byte at `offset` in the buffer to the end of its segment.
  Segment SegmentAt(uint64_t offset) const;

 private:
  struct Keys {
    uint32_t lkey;
    uint32_t rkey;
  };

  absl::Status RegisterSegments(const Source& source, Quota& keys);
  // Where the segment that holds `offset` ends.
  uint64_t SegmentEnd(uint64_t offset) const;
  uint64_t SegmentIndex(uint64_t offset) const;

  const RegionId id_;
  const RegionSpec spec_;
  const BufferKind kind_;
  // Only `domain_` keeps the device open, so that a revoked lease cannot hold up its removal.
  const Device* const device_;
  const std::string device_name_;
  const uint64_t max_region_bytes_;
  const absl::Time since_;
  const uint64_t base_;  // The address by which the NIC knows the buffer's first byte.
  absl::InlinedVector<Keys, 1> keys_;

  std::shared_ptr<Domain> domain_;
  Charge charge_;
  Backing backing_;
  absl::InlinedVector<MemoryRegion, 1> registrations_;
};

}  // namespace rdmareg

#endif  // RDMAREG_DAEMON_MEMORY_REGION_H_
