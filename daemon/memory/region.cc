#include "daemon/memory/region.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/time/clock.h"
#include "base/mapping.h"
#include "daemon/support/error.h"
#include "daemon/support/random.h"

namespace rdmareg {
namespace {

std::atomic<RegionId> next_id = 1;

// mlx5 reissues a dead rkey at once. A fresh address keeps a peer's late write out of the next
// buffer to get that key. Offsets are below 2^63, so adding one cannot wrap.
uint64_t RandomBase() {
  constexpr uint64_t kAlignment = uint64_t{1} << 30;
  return kAlignment + RoundDown(SecureRandom() >> 2, kAlignment);
}

uint64_t SegmentStride(uint64_t max_region_bytes) {
  return std::max(RoundDown(max_region_bytes, PageSize()), PageSize());
}

}  // namespace

Region::Region(const RegionSpec& spec, BufferKind kind, std::shared_ptr<Domain> domain)
    : id_(next_id++),
      spec_(spec),
      kind_(kind),
      device_(&domain->device()),
      device_name_(device_->name()),
      max_region_bytes_(device_->caps().max_region_bytes),
      since_(absl::Now()),
      base_(RandomBase()),
      domain_(std::move(domain)) {}

absl::Status Region::Register(const Source& source, Buffers& buffers, Quota& keys) {
  // Before Linux 6.2 the kernel pins for writing, even for a region that cannot be written.
  ASSIGN_OR_RETURN(backing_, buffers.Back(source, spec_.offset, spec_.length, source.writable));
  absl::Status result = RegisterSegments(source, keys);
  result.Update(backing_.ConfirmPinned());
  return result;
}

absl::Status Region::RegisterSegments(const Source& source, Quota& keys) {
  const RegionClass& group = spec_.group;
  ASSIGN_OR_RETURN(charge_, keys.Reserve(Resource::kRegions, segment_count()));

  for (uint64_t at = spec_.offset; at < spec_.offset + spec_.length; at = SegmentEnd(at)) {
    const uint64_t length = SegmentEnd(at) - at;
    absl::StatusOr<MemoryRegion> made =
        kind_ == BufferKind::kDmaBuf
            ? domain_->RegisterDmaBuf(source.fd, at, length, base_ + at, group.access,
                                      group.relaxed)
            : domain_->RegisterHost(backing_.data() + (at - spec_.offset), length, base_ + at,
                                    group.access, group.relaxed);
    if (!made.ok()) {
      if (segment_count() == 1) return made.status();
      return WithContext(made.status(),
                         absl::StrFormat("segment %d of %d", keys_.size() + 1, segment_count()));
    }
    keys_.push_back({made->lkey(), made->rkey()});
    registrations_.push_back(*std::move(made));
  }
  return absl::OkStatus();
}

absl::Status Region::Deregister() {
  absl::Status result;
  for (MemoryRegion& registration : registrations_) {
    if (registration) result.Update(registration.Deregister());
  }
  RETURN_IF_ERROR(result);
  backing_ = {};
  charge_ = {};
  domain_.reset();
  return absl::OkStatus();
}

uint64_t Region::segment_count() const { return SegmentIndex(spec_.offset + spec_.length - 1) + 1; }

Segment Region::SegmentAt(uint64_t offset) const {
  const Keys& keys = keys_[SegmentIndex(offset)];
  return {base_ + offset, SegmentEnd(offset) - offset, keys.lkey, keys.rkey};
}

// A range that fits is never split. Otherwise the splits fall on page boundaries, so that no
// aligned word, which an atomic operation needs whole, lies in two segments.
uint64_t Region::SegmentIndex(uint64_t offset) const {
  if (spec_.length <= max_region_bytes_) return 0;
  return (offset - RoundDown(spec_.offset, PageSize())) / SegmentStride(max_region_bytes_);
}

uint64_t Region::SegmentEnd(uint64_t offset) const {
  const uint64_t end = spec_.offset + spec_.length;
  if (spec_.length <= max_region_bytes_) return end;
  return std::min(end, RoundDown(spec_.offset, PageSize()) +
                           (SegmentIndex(offset) + 1) * SegmentStride(max_region_bytes_));
}

}  // namespace rdmareg
