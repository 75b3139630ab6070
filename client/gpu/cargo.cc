#include "client/gpu/cargo.h"

#include <algorithm>

#include "client/gpu/device_buffer.h"

namespace rdmareg::client::gpu {

void Cargo::Note(Lease& lease, uint64_t offset, uint64_t length) {
  Buffer& buffer = *lease.buffer();
  if (&buffer != last_ || runs_.back().end != bytes_) {
    const auto* const device = dynamic_cast<const DeviceBuffer*>(&buffer);
    const bool staged = Twin::Of(buffer) != nullptr;
    if (!staged && (device == nullptr || !device->needs_flush())) return;
    staged_ |= staged;
    last_ = &buffer;
    runs_.push_back({lease.buffer(), bytes_, bytes_, staged});
  }
  Run& run = runs_.back();
  run.end += length;
  offset += lease.buffer_offset();
  if (!run.ranges.empty() && run.ranges.back().offset + run.ranges.back().length == offset) {
    run.ranges.back().length += length;
  } else {
    run.ranges.push_back({offset, length});
  }
}

Status Cargo::Load(Deadline deadline) const {
  for (const Run& run : runs_) {
    const std::shared_ptr<Buffer> buffer = run.buffer.lock();
    Twin* const twin = buffer ? Twin::Of(*buffer) : nullptr;
    if (twin == nullptr) continue;
    RDMAREG_TRY(inbound_ ? twin->Settle(deadline)
                         : twin->Copy(Twin::Direction::kIntoTwin, run.ranges, deadline));
  }
  return {};
}

Status Cargo::Unload(uint64_t arrived, Deadline deadline) const {
  if (!inbound_) return {};
  for (const Run& run : runs_) {
    if (run.begin >= arrived) continue;
    const std::shared_ptr<Buffer> buffer = run.buffer.lock();
    if (!buffer && run.staged) return Twin::Released();
    if (!buffer) continue;
    Twin* const twin = Twin::Of(*buffer);
    if (twin == nullptr) {
      RDMAREG_TRY(static_cast<const DeviceBuffer&>(*buffer).Flush());
      continue;
    }
    // A short message leaves the rest of a receive's memory as it was.
    std::vector<Twin::Range> ranges;
    uint64_t left = arrived - run.begin;
    for (auto range = run.ranges.begin(); range != run.ranges.end() && left > 0; ++range) {
      ranges.push_back({range->offset, std::min(range->length, left)});
      left -= ranges.back().length;
    }
    RDMAREG_TRY(twin->Copy(Twin::Direction::kOutOfTwin, ranges, deadline));
  }
  return {};
}

}  // namespace rdmareg::client::gpu
